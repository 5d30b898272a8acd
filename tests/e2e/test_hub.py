"""Serving a model by its id: downloads from a mock hub, into the cache that huggingface_hub uses."""

import json

import huggingface_hub
import pytest
from mock_hub import MODEL, MockHub, is_large

from server import Server, StartError

INDEX = "model.safetensors.index.json"
UNNEEDED = {"README.md": b"# Tiny", "consolidated.safetensors": b"a second copy", "onnx/config.json": b"{}"}


@pytest.fixture
def files(tiny_checkpoint):
    return {path.name: path.read_bytes() for path in tiny_checkpoint("llama").iterdir()}


@pytest.fixture
def shard(files):
    return min(filter(is_large, files))


@pytest.fixture
def hub(files):
    hub = MockHub(files | UNNEEDED)
    yield hub
    hub.close()


@pytest.fixture
def home(tmp_path):
    return tmp_path / "hf home"


@pytest.fixture
def serve(hub, home):
    """Starts and stops a server that knows only the mock hub, and returns its log."""
    unset = ["HF_TOKEN", "HUGGING_FACE_HUB_TOKEN", "HF_TOKEN_PATH", "HF_HUB_CACHE", "HUGGINGFACE_HUB_CACHE"]
    settings = dict.fromkeys(unset, "") | {"HF_HUB_OFFLINE": "0", "no_proxy": "*"}
    settings |= {"HF_ENDPOINT": hub.url + "/", "HF_HOME": str(home)}

    def serve(*flags, model=MODEL, **env):
        with Server(model, "--device", "cpu", *flags, env=settings | env) as server:
            return server.log()

    return serve


def cached(cache, name, revision=None):
    """The bytes of a file, as huggingface_hub finds it."""
    with open(huggingface_hub.try_to_load_from_cache(MODEL, name, cache, revision), "rb") as file:
        return file.read()


def names(hub):
    return sorted(download.name for download in hub.downloads)


def test_downloads_once_what_it_needs_where_huggingface_hub_finds_it(serve, hub, home, files):
    serve()
    serve()
    assert names(hub) == sorted(files)
    assert {name: cached(home / "hub", name) for name in files} == files
    assert not huggingface_hub.scan_cache_dir(home / "hub").warnings


def test_uses_what_huggingface_hub_downloaded(serve, hub, tmp_path, files):
    for name in files:
        huggingface_hub.hf_hub_download(MODEL, name, cache_dir=tmp_path, endpoint=hub.url, token=False)
    hub.downloads.clear()
    serve(HF_HUB_CACHE=str(tmp_path), HF_HUB_OFFLINE="1")
    serve(HF_HUB_CACHE=str(tmp_path))
    assert not hub.downloads


def test_a_new_commit_downloads_only_what_changed(serve, hub, home):
    serve()
    hub.downloads.clear()
    hub.commit = "d" * 40
    hub.files["config.json"] += b"\n"
    serve()
    assert names(hub) == ["config.json"]
    assert cached(home / "hub", "config.json") == hub.files["config.json"]


def test_each_revision_keeps_its_own_files(serve, hub, home, files):
    def says_float32(*flags, **env):
        return " in float32" in serve(*flags, **env)

    assert not says_float32()
    hub.revision, hub.commit = "refs/pr/1", "d" * 40
    hub.files["config.json"] = json.dumps(json.loads(files["config.json"]) | {"dtype": "float32"}).encode()
    for offline in "01":
        assert says_float32("--revision", hub.revision, HF_HUB_OFFLINE=offline)
        assert says_float32("--revision", hub.commit, HF_HUB_OFFLINE=offline)
    assert not says_float32(HF_HUB_OFFLINE="1")
    assert cached(home / "hub", "config.json", hub.revision) == hub.files["config.json"]


def test_dummy_weights_are_not_downloaded(serve, hub):
    serve("--load-format", "dummy")
    assert not any(map(is_large, names(hub)))
    with pytest.raises(StartError, match="HF_HUB_OFFLINE"):
        serve(HF_HUB_OFFLINE="true")


def test_falls_back_to_the_cache_when_the_hub_is_down(serve, hub):
    hub.is_down = True
    with pytest.raises(StartError, match="503"):
        serve()
    hub.is_down = False
    serve()
    hub.is_down = True
    assert "cached copy" in serve()


def test_resumes_after_a_break(serve, hub, home, files, shard):
    hub.faults[shard] = files[shard][:1000]
    serve()
    assert [download.first_byte for download in hub.downloads if download.name == shard] == [0, 1000]
    assert cached(home / "hub", shard) == files[shard]


@pytest.mark.parametrize("honours_ranges", [True, False])
def test_resumes_what_an_earlier_run_left(serve, hub, home, files, shard, honours_ranges):
    hub.honours_ranges = honours_ranges
    blobs = home / "hub/models--owner--tiny/blobs"
    blobs.mkdir(parents=True)
    (blobs / f"{hub.hash(shard)}.incomplete").write_bytes(files[shard][:1000])
    serve()
    assert [download.first_byte for download in hub.downloads if download.name == shard] == [1000 * honours_ranges]
    assert cached(home / "hub", shard) == files[shard]


def test_a_file_of_the_wrong_size_is_not_kept(serve, hub, home, files, shard):
    hub.faults[shard] = files[shard] + b"more"
    with pytest.raises(StartError, match=f"more than .* bytes of {shard}"):
        serve()
    serve()
    assert cached(home / "hub", shard) == files[shard]


def test_a_file_of_the_wrong_hash_is_not_kept(serve, hub, home, files, shard):
    for name in ("config.json", shard):
        hub.faults[name] = files[name][:-1] + bytes([files[name][-1] ^ 1])
        with pytest.raises(StartError, match=f"{name} .* without the hash"):
            serve()
    serve()
    assert {name: cached(home / "hub", name) for name in files} == files


def test_a_gated_model_needs_a_token_which_only_the_hub_gets(serve, hub, home):
    hub.token = "hf_right"
    with pytest.raises(StartError, match=r"gated.*set HF_TOKEN"):
        serve()
    (home / "token").write_text("\ufeffhf_right\r\n")
    with pytest.raises(StartError, match=r"gated.*your token"):
        serve(HF_TOKEN="hf_wrong")
    assert "hf_right" not in serve()
    seen = {(is_large(download.name), download.authorization) for download in hub.downloads}
    assert seen == {(False, "Bearer hf_right"), (True, None)}


@pytest.mark.parametrize("name", ["../../../escaped.safetensors", "/escaped.safetensors"])
def test_a_shard_outside_the_folder_is_refused(serve, hub, name):
    hub.files |= {INDEX: json.dumps({"weight_map": {"x": name}}).encode(), name: b"x"}
    with pytest.raises(StartError, match="outside"):
        serve()
    assert name not in names(hub)


@pytest.mark.parametrize(
    ("model", "flags", "message"),
    [
        ("owner/tyni", [], "check the spelling"),
        ("./no/such/folder", [], "neither a folder"),
        (__file__, [], "is a file"),
        (MODEL, ["--revision", "refs/pr/1"], "no revision refs/pr/1"),
        (MODEL, ["--revision", "../main"], "not a revision"),
    ],
    ids=["id", "folder", "file", "revision", "escaping revision"],
)
def test_a_mistyped_model_is_named(serve, model, flags, message):
    with pytest.raises(StartError, match=message):
        serve(*flags, model=model)


@pytest.mark.mpi
def test_a_layout_is_checked_before_the_weights_are_downloaded(serve, hub, files):
    with pytest.raises(StartError, match="cannot run with -tp 3"):
        serve("-tp", 3)
    assert not any(map(is_large, names(hub)))
    serve("-tp", 2)
    assert names(hub) == sorted(files)
