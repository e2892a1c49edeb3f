import subprocess
import sys


def test_making_a_store_loads_neither_pandas_nor_numpy_and_leaves_them_importable(tmp_path):
    script = """
import importlib.util, pathlib, sys
from appliance.store.migrations import migrate
migrate(pathlib.Path(sys.argv[1]))
print([name for name in ("pandas", "numpy", "sqlite_utils") if name in sys.modules])
print(importlib.util.find_spec("pandas").name)
"""
    command = [sys.executable, "-c", script, tmp_path / "control.db"]
    assert subprocess.check_output(command, text=True) == "['sqlite_utils']\npandas\n"
