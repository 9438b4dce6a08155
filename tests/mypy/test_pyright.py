from tests.mypy.checkers import expected, project, pyright


def test_pyright_infers_the_types_and_rejects_what_needs_no_plugin(tmp_path):
    errors = pyright(tmp_path, *project(tmp_path))
    assert sorted(errors) == sorted(expected("EDRFO")), errors
