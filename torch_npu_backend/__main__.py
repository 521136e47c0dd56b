"""`python -m torch_npu_backend`."""

import sys

from torch_npu_backend._api.cli import main

if __name__ == "__main__":
    sys.exit(main())
