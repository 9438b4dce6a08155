import pytest
import torch

needs_the_device = pytest.mark.skipif(torch.__version__ < "2.10", reason="it needs torch 2.10")
