#!/usr/bin/env python3
"""usage: pack.py OUTPUT MODULE...

Packs the modules of ccl_compare into one program, which can be copied to another machine.
"""

import shutil
import sys
import tempfile
import zipapp
from pathlib import Path

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        package = Path(scratch, "ccl_compare")
        package.mkdir()
        for module in sys.argv[2:]:
            shutil.copy(module, package)
        zipapp.create_archive(scratch, sys.argv[1], "/usr/bin/env python3", "ccl_compare.main:main")
