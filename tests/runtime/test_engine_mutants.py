"""Damaged and hostile engine files: each loads to the same result, or is refused with our error.

A mutant that is resealed has right checksums again, so it reaches the checks behind them.
"""

import hashlib
import json
import random
import shutil
import zlib
from contextlib import suppress

import pytest
import torch
from support.sharding import Case

import glulam
from glulam.backends.tensorrt import api
from glulam.errors import EngineError, GlulamError
from glulam.runtime import Session, load_engine
from glulam.runtime.storage import plan as plans
from glulam.runtime.storage.checks import MOST_BYTES, MOST_NODES, MOST_STEPS
from glulam.runtime.storage.config import digest
from glulam.runtime.storage.plan import serialize

CASE = Case(8, 12, "blocks", "fp8_rowwise", torch.float16)
X = CASE.tokens(3)
ODD_VALUES = [
    *(None, True, -1, 0, 1, 3, 2**31, 10**30, 0.5, float("nan"), [], [[]], [-1, -1], {}),
    *("", "input", "constant", "foreign", "int8", "../rank0.engine", "__import__('os').abort()"),
]


def saved(folder, backend="torch"):
    glulam.build(CASE.model(), max_tokens=8, backend=backend).save(folder)
    return folder


def edit_config(folder, change, reseal=True):
    data = json.loads((folder / "config.json").read_text())
    checksum = data.pop("checksum")
    change(data)
    data["checksum"] = digest(data) if reseal else checksum
    (folder / "config.json").write_text(json.dumps(data))


def edit_graph(folder, change):
    plan, header = (folder / "rank0.engine").read_bytes(), plans._HEADER
    end = header.size + header.unpack_from(plan)[2]
    data = json.loads(plan[header.size : end])
    change(data)
    text = json.dumps(data).encode()
    body = text + plan[end:]
    plan = header.pack(plans.MARKER, plans.VERSION, len(text), zlib.crc32(body)) + body
    (folder / "rank0.engine").write_bytes(plan)
    seal = {"size": len(plan), "sha256": hashlib.sha256(plan).hexdigest()}
    edit_config(folder, lambda config: config["ranks"][0].update(seal))


def places(data):
    for key in list(data) if isinstance(data, dict) else range(len(data)):
        yield data, key
        if isinstance(data[key], dict | list):
            yield from places(data[key])


def mutate_json(data, draw):
    holder, key = draw.choice(list(places(data)))
    if draw.random() < 0.2:
        del holder[key]
    else:
        holder[key] = draw.choice(ODD_VALUES)


def mutate_bytes(data, draw):
    at = draw.randrange(len(data))
    flipped = bytes([data[at] ^ 1 << draw.randrange(8)])
    tails = (flipped + data[at + 1 :], b"", data[at + 1 :], b" " + data[at:], bytes(len(data) - at))
    return data[:at] + draw.choice(tails)


@pytest.mark.parametrize("backend", ["torch", "triton", "tensorrt"])
@pytest.mark.parametrize("name", ["config.json", "rank0.engine"])
def test_damaged_bytes_never_reach_a_backend(backend, name, tmp_path):
    original = load_engine(saved(tmp_path, backend))
    whole, draw, refused = (tmp_path / name).read_bytes(), random.Random(0), 0
    for _ in range(150):
        (tmp_path / name).write_bytes(mutate_bytes(whole, draw))
        try:
            engine = load_engine(tmp_path)
        except EngineError as error:
            assert name in str(error)
            refused += 1
        else:
            assert serialize(engine._program) == serialize(original._program)
            assert engine._program.description == original._program.description
            assert engine.mapping == original.mapping
    assert refused > 100


def test_a_damaged_bare_plan_is_refused(tmp_path):
    plan, draw = (saved(tmp_path) / "rank0.engine").read_bytes(), random.Random(0)
    for _ in range(200):
        mutant = plans.MARKER + mutate_bytes(plan[len(plans.MARKER) :], draw)
        if mutant != plan:
            with pytest.raises(EngineError):
                Session.from_serialized_engine(mutant)


@pytest.mark.parametrize("reseal", [False, True])
def test_an_edited_config_gives_the_same_result_or_is_refused(reseal, tmp_path):
    expected = load_engine(saved(tmp_path))(X)
    text, draw = (tmp_path / "config.json").read_text(), random.Random(1)
    for _ in range(400):
        (tmp_path / "config.json").write_text(text)
        edit_config(tmp_path, lambda data: mutate_json(data, draw), reseal)
        with suppress(GlulamError):
            assert torch.equal(load_engine(tmp_path)(X), expected)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_resealed_graph_is_another_sound_program_or_is_refused(backend, tmp_path):
    source, draw, loaded = saved(tmp_path / "source", backend), random.Random(2), 0
    for _ in range(500):
        folder = shutil.copytree(source, tmp_path / "mutant", dirs_exist_ok=True)
        edit_graph(folder, lambda data: mutate_json(data, draw))
        with suppress(GlulamError):
            engine = load_engine(folder)
            loaded += 1
            if backend == "torch":
                assert engine(X).shape == X.shape
    assert 0 < loaded < 250


def formula_of(data):
    return next(node["attrs"]["formula"] for node in data["nodes"] if node["op"] == "pointwise")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda data: data["nodes"].extend([0] * MOST_NODES), "nodes, and the limit is 50,000"),
        (lambda data: formula_of(data)["steps"].extend([0] * MOST_STEPS), "limit is 1,000"),
        (lambda data: data.update(padding=" " * MOST_BYTES), "bytes of graph"),
        (lambda data: data["tensors"].append(["int8", [2**30] * 3]), "bytes of weights"),
        (lambda data: formula_of(data)["steps"].append(["exit()", [0]]), "cannot hold the step"),
        (lambda data: formula_of(data)["steps"].append(["neg", ["exit()"]]), "cannot hold"),
        (lambda data: formula_of(data).update(arity="v0): exit()"), "is not of type int"),
        (lambda data: data.update(backend="os"), "unknown backend"),
    ],
)
def test_limits_and_text_in_place_of_code(change, message, tmp_path):
    edit_graph(saved(tmp_path, "triton"), change)
    with pytest.raises(EngineError, match=rf"rank0\.engine.*{message}"):
        load_engine(tmp_path)


def test_deep_nesting_is_refused(tmp_path):
    (saved(tmp_path) / "config.json").write_text('{"format": "glulam-engine", "a":' + "[" * 10**5)
    with pytest.raises(EngineError, match=r"config\.json is damaged"):
        load_engine(tmp_path)


def test_a_newer_format_is_refused_by_name(tmp_path):
    newer = {"format_version": 3, "glulam_version": "9.0", "ranks": "in another layout"}
    edit_config(saved(tmp_path), lambda data: data.update(newer), reseal=False)
    with pytest.raises(EngineError, match=r"config\.json is in format 3, from glulam 9.0.*upgrade"):
        load_engine(tmp_path)


def test_another_tensorrts_engine_names_both_versions(tmp_path):
    other = {"tensorrt_version": "tensorrt 10.3.0"}
    edit_config(saved(tmp_path, "tensorrt"), lambda data: data.update(other))
    with pytest.raises(EngineError, match=rf"tensorrt 10.3.0.*{api.version()}.*glulam.build"):
        load_engine(tmp_path)
