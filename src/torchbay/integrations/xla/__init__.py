"""XLA: the ``xla`` and ``tpu`` backends, and the ``xla_spmd`` and ``xla_ddp`` strategies."""
