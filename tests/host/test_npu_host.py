import os
import sys

import pytest

from ascend_ray.errors import UserError
from ascend_ray.host import npu_host


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setattr(npu_host, "ROOT", tmp_path)
    monkeypatch.setattr(os, "environ", {"HOME": str(tmp_path / "home"), "PATH": str(tmp_path / "bin")})
    return tmp_path


def write(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def test_only_a_chips_own_file_counts_as_an_npu(root):
    write(root / "dev/davinci_manager")
    assert not npu_host.has_npus()
    write(root / "dev/davinci4")
    assert npu_host.has_npus()


@pytest.mark.parametrize(("text", "devices"), [(None, None), ("", []), ("3", [3]), ("0,2,10", [0, 2, 10])])
def test_visible_devices(text, devices):
    if text is not None:
        os.environ["ASCEND_RT_VISIBLE_DEVICES"] = text
    assert npu_host.visible_devices() == devices


@pytest.mark.parametrize(("text", "fix"), [("0, 1", "no spaces"), ("all", "ids"), ("2,1", "to 1,2"), ("1,1", "to 1")])
def test_visible_devices_that_cann_would_misread_are_refused(text, fix):
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = text
    with pytest.raises(UserError, match=fix):
        npu_host.visible_devices()


@pytest.fixture
def install(root, monkeypatch):
    """Puts a stand-in for torch_npu, and nothing else, on the import path."""

    def install(source, version="2.13.0.post1"):
        write(root / "site/torch_npu.py", source)
        for name, number in (("torch", "2.13.0+cpu"), ("torch_npu", version)):
            write(root / f"site/{name}-{number}.dist-info/METADATA", f"Name: {name}\nVersion: {number}\n")

    monkeypatch.setattr(sys, "path", [str(root / "site"), *(path for path in sys.path if "-packages" not in path)])
    monkeypatch.delitem(sys.modules, "torch_npu", raising=False)
    yield install
    sys.modules.pop("torch_npu", None)


def with_devices(count):
    return f"class npu:\n    device_count = staticmethod(lambda: {count})"


def test_torch_npu_is_loaded_with_autoloading_off(install):
    install("import os\nautoload = os.environ['TORCH_DEVICE_BACKEND_AUTOLOAD']\n" + with_devices(2))
    assert npu_host.load_torch_npu().autoload == "0"


def test_missing_torch_npu_names_the_extra(install):
    with pytest.raises(UserError, match=r'not installed; run `pip install "\.\[npu\]"`'):
        npu_host.load_torch_npu()


def test_torch_npu_of_another_release_is_refused(install):
    install(with_devices(1), version="2.10.0")
    with pytest.raises(UserError, match=r"torch_npu 2\.10\.0 does not pair with torch 2\.13\.0"):
        npu_host.load_torch_npu()


@pytest.mark.parametrize("folder", ["usr/local/Ascend/ascend-toolkit", "usr/local/Ascend/cann-9.1", "home/Ascend/cann"])
def test_missing_cann_names_the_script_that_exists(install, root, folder):
    script = write(root / folder / "set_env.sh")
    install("raise ImportError('libhccl.so: cannot open shared object file')")
    with pytest.raises(UserError, match=f"libhccl.so cannot be loaded; run `source {script}`"):
        npu_host.load_torch_npu()


@pytest.mark.parametrize(
    ("failure", "advice"),
    [
        ("ImportError('libhccl.so: cannot open shared object file')", "install the CANN toolkit"),
        ("ImportError('libascend_hal.so: cannot open shared object file')", "install the driver"),
        ("ImportError('libtorch_npu.so: undefined symbol: aclrtX')", "does not match this build"),
        ("RuntimeError('Two accelerators cannot be used')", r"torch==2\.13\.0 --index-url"),
        ("Exception('no such folder; source set_env.sh')", "complete installation"),
        ("KeyError('odd')", "KeyError: 'odd'"),
    ],
)
def test_a_failed_import_is_explained(install, failure, advice):
    install(f"raise {failure}")
    with pytest.raises(UserError, match=advice):
        npu_host.load_torch_npu()


def test_having_no_device_is_explained_by_its_cause(install, root):
    install(with_devices(0))
    with pytest.raises(UserError, match="there is no /dev/davinciN"):
        npu_host.load_torch_npu()
    write(root / "dev/davinci0")
    with pytest.raises(UserError, match="may open it"):
        npu_host.load_torch_npu()
    os.environ["ASCEND_RT_VISIBLE_DEVICES"] = "5"
    with pytest.raises(UserError, match="ASCEND_RT_VISIBLE_DEVICES='5'"):
        npu_host.load_torch_npu()


def set_defaults(is_310p=False, address=None, several_communicators=False):
    return npu_host.set_vendor_defaults(is_310p=is_310p, address=address, several_communicators=several_communicators)


def test_our_own_defaults_are_revised_as_more_is_known():
    for known, mode in [
        ({"is_310p": None}, None),
        ({}, "AIV"),
        ({"several_communicators": True}, None),
        ({}, "AIV"),
        ({"is_310p": True}, None),
    ]:
        assert set_defaults(**known) == []
        assert os.environ.get("HCCL_OP_EXPANSION_MODE") == mode
        assert os.environ["PYTORCH_NPU_ALLOC_CONF"] == "expandable_segments:True"


def test_the_users_settings_are_kept():
    theirs = {"PYTORCH_ALLOC_CONF": "max_split_size_mb:64", "HCCL_SOCKET_IFNAME": "eth1", "HCCL_BUFFSIZE": "1024"}
    os.environ.update(theirs)
    set_defaults(address="192.0.2.7")
    os.environ["TASK_QUEUE_ENABLE"] = theirs["TASK_QUEUE_ENABLE"] = "0"
    set_defaults(address="192.0.2.7")
    assert theirs.items() <= os.environ.items()
    assert not {"PYTORCH_NPU_ALLOC_CONF", "HCCL_IF_IP"} & os.environ.keys()


@pytest.mark.parametrize(("address", "used"), [("192.0.2.7", "192.0.2.7"), ("127.0.0.1", None), ("node-1", None)])
def test_hccl_gets_only_an_address_that_other_hosts_can_reach(address, used):
    set_defaults(address=address)
    assert os.environ.get("HCCL_IF_IP") == used


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("TASK_QUEUE_ENABLE", "2"),
        ("ASCEND_LAUNCH_BLOCKING", "1"),
        ("PYTORCH_NPU_ALLOC_CONF", "expandable_segments:True, pin_memory_expandable_segments:True"),
        ("HCCL_OP_EXPANSION_MODE", "AIV"),
    ],
)
def test_a_harmful_setting_is_kept_with_a_notice(name, value):
    os.environ[name] = value
    (notice,) = set_defaults(is_310p=True)
    assert name in notice
    assert os.environ[name] == value


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("RANK_TABLE_FILE", "/ranks.json"),
        ("P2P_HCCL_BUFFSIZE", "20"),
        ("TORCH_HCCL_BLOCKING_WAIT", "1"),
        ("HCCL_ASYNC_ERROR_HANDLING", "1"),
        ("TORCH_HCCL_DESYNC_DEBUG", "1"),
    ],
)
def test_a_setting_that_harms_hccl_gets_a_notice(name, value):
    os.environ[name] = value
    (notice,) = npu_host.set_vendor_defaults(is_310p=False, address=None, several_communicators=False, in_pool=True)
    assert name in notice
    assert ("HCCL_OP_EXPANSION_MODE" in os.environ) == (name != "P2P_HCCL_BUFFSIZE")
