from decimal import Decimal
from types import SimpleNamespace

from appliance.library.arguments import nano
from appliance.library.hardware import Gpus


def test_a_decimal_is_exact_however_it_prints():
    assert (nano(Decimal("1E+2")), nano(Decimal("5.00E-7"))) == (100 * 10**9, 500)


def test_a_gpu_is_in_the_box_by_its_index_or_its_uuid(monkeypatch):
    listed = [SimpleNamespace(index=0, uuid="GPU-aa"), SimpleNamespace(index=None, uuid="GPU-bb")]
    monkeypatch.setattr(Gpus, "list", lambda _: listed)
    names = (0, "0", "gpu-AA", "GPU-bb", 1, "None", "GPU-cc")
    assert [name for name in names if name in Gpus(None)] == [0, "0", "gpu-AA", "GPU-bb"]
