"""`python -m torch_npu_backend`."""

import sys

from torch_npu_backend._tools.cli import main

if __name__ == "__main__":
    sys.exit(main())
