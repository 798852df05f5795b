"""Meters in one process: their figures, refusals and states."""

import copy
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
from meter_cases import KINDS, batch, by_definition, fed, feed, fractions, meter_for, vectors
from support import HERE

import tensorferry as ferry
from tensorferry import meters
from tensorferry.compat import classy_meters

FLOATS = [np.float16, ml_dtypes.bfloat16, np.float32, np.float64]
CLASSY = {
    "accuracy": classy_meters.AccuracyMeter,
    "precision_at_k": classy_meters.PrecisionAtKMeter,
    "recall_at_k": classy_meters.RecallAtKMeter,
    "video_accuracy": classy_meters.VideoAccuracyMeter,
}

each_kind = pytest.mark.parametrize("kind", KINDS)
each_interface = pytest.mark.parametrize(
    ("make", "refusal"),
    [(meter_for, ferry.InvalidArgument), (lambda case: meter_for(case, CLASSY), AssertionError)],
    ids=["meters", "classy"],
)


@pytest.fixture(autouse=True)
def alone(monkeypatch):
    monkeypatch.delenv("WORLD_SIZE", raising=False)


@each_interface
@pytest.mark.parametrize("case", vectors("update_reset"))
def test_vector_gives_its_fractions_again_after_a_reset(case, make, refusal):
    meter = make(case)
    for _ in range(2):
        for each in case["batches"]:
            feed(meter, case, each)
        meter.sync_state()
        assert meter.value == fractions(case["expected"])
        meter.reset()
        assert set(meter.value.values()) == {0}


@each_interface
@pytest.mark.parametrize("case", vectors("validate_error", "update_error"))
def test_vector_is_refused(case, make, refusal):
    meter = make(case)
    with pytest.raises(refusal):
        if case["kind"] == "validate_error":
            meter.validate(case["scores_shape"], case["target_shape"])
        else:
            feed(meter, case, *case["batches"])


@pytest.mark.parametrize("case", vectors("state_transfer"))
def test_vector_moves_between_meters(case):
    first, second, classy = meter_for(case), meter_for(case), meter_for(case, CLASSY)
    for meter, name in (first, "meter0_batch"), (second, "meter1_batch"):
        feed(meter, case, case[name])
        meter.sync_state()
    assert all(first.value[key] != second.value[key] for key in first.value)
    first.load_state_dict(second.state_dict())
    classy.set_classy_state(second.state_dict())
    assert first.value == second.value == classy.value == fractions(case["expected"])
    assert classy.get_classy_state() == second.state_dict()


def targets(form, random, rows, classes):
    labels = random.integers(classes, size=rows)
    if form == "index":
        return labels
    if form == "one-hot":
        return labels[:, None] == np.arange(classes)
    if form == "multi-hot":  # From no positives to all of them.
        return (random.random((rows, classes)) < np.linspace(0, 1, rows)[:, None] ** 3).astype(int)
    return random.random((rows, classes)).astype(np.float16)


@each_kind
@pytest.mark.parametrize("form", ["index", "one-hot", "multi-hot", "soft"])
@pytest.mark.parametrize("dtype", [*FLOATS, np.int8])
def test_figures_follow_the_definitions_with_ties_to_the_lowest_index(kind, form, dtype):
    random = np.random.default_rng(1)
    levels = [-3, -1, 0, 2] if dtype is np.int8 else [-np.inf, -2, -1e-7, -0.0, 0.0, 1e-7, np.inf]
    for classes in 3, 33, 150:
        topk = sorted({1, 2, classes // 2, classes})
        scores = random.choice(levels, (40, classes)).astype(dtype)
        target = targets(form, random, *scores.shape)
        meter = fed(KINDS[kind](topk), (scores[:9], target[:9]), (scores[9:], target[9:]))
        assert meter.value == pytest.approx(by_definition(kind, topk, scores, target), rel=1e-12)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32", "float64"])
def test_figures_agree_with_torchmetrics(dtype):
    import torch
    from torchmetrics.functional import classification, retrieval

    random = np.random.default_rng(2)
    # Each row is a permutation of numbers that every dtype holds exactly, so nothing ties.
    scores = random.permuted(np.tile(np.arange(100) / 128, (60, 1)), axis=1)
    scores = torch.tensor(scores).to(getattr(torch, dtype))
    labels = torch.tensor(random.integers(100, size=60))
    relevant = torch.tensor(random.permuted(np.tile(np.arange(100) < 12, (60, 1)), axis=1))
    for k in 1, 5, 30:
        theirs = classification.multiclass_accuracy(scores, labels, 100, "micro", top_k=k)
        assert fed(meters.Accuracy(k), (scores, labels)).value[f"top_{k}"] == pytest.approx(theirs)
        for kind, function in [
            (meters.Accuracy, retrieval.retrieval_hit_rate),
            (meters.PrecisionAtK, retrieval.retrieval_precision),
            (meters.RecallAtK, retrieval.retrieval_recall),  # Every row has as many positives.
        ]:
            theirs = np.mean(
                [function(*row, top_k=k) for row in zip(scores, relevant, strict=True)]
            )
            assert fed(kind(k), (scores, relevant)).value[f"top_{k}"] == pytest.approx(theirs, 1e-5)


def test_mean_agrees_with_torchmetrics():
    import torch
    import torchmetrics

    ours, theirs = meters.Mean(), torchmetrics.MeanMetric()
    values = torch.linspace(-1, 5, 600).reshape(2, 300)
    for arguments in (2.5,), (torch.tensor(4.0), 32), (values,), (values, 3), (values, values**2):
        ours.update(*arguments)
        theirs.update(*arguments)
        assert ours.value == pytest.approx(float(theirs.compute()), rel=1e-5)


def test_tensors_of_any_library_and_layout_count_alike():
    import jax.numpy as jnp
    import torch

    scores, labels = batch(50)
    expected = by_definition("accuracy", (1, 3), scores, labels)
    unaligned = np.frombuffer(b"x" + scores.tobytes(), np.float32, offset=1).reshape(scores.shape)
    for given in [
        (torch.tensor(scores, requires_grad=True), torch.tensor(labels)[:, None]),
        (jnp.asarray(scores), jnp.asarray(labels)),
        (np.asfortranarray(scores), labels.astype(np.uint8)),
        (scores.astype(">f4"), labels.astype(np.float32)),
        (unaligned, labels),
        (scores.tolist(), labels.tolist()),
    ]:
        assert fed(meters.Accuracy((3, 1, 3)), given).value == expected


def test_scores_on_a_gpu_count_alike():
    import torch

    if not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    given = [torch.tensor(each, device="cuda") for each in batch(50)]
    assert fed(meters.Accuracy(2), given).value == by_definition("accuracy", [2], *batch(50))


@each_kind
def test_masked_rows_are_neither_read_nor_counted(kind):
    scores, labels = batch(20)
    keep = np.arange(20) % 3 > 0
    expected = fed(KINDS[kind]((1, 2)), (scores[keep], labels[keep])).state_dict()["unsynced"]
    scores[~keep], labels[~keep] = np.nan, -100
    for mask in keep, keep.astype(np.float32), keep.tolist():
        assert fed(KINDS[kind]((1, 2)), (scores, labels, mask)).state_dict()["unsynced"] == expected


def test_nothing_seen_is_zero():
    empty = np.zeros((0, 7)), np.zeros(0, int)
    for meter in *(kind(2) for kind in KINDS.values()), meters.VideoAccuracy(2, 3, 3):
        assert fed(meter, empty, (*batch(3), [False] * 3)).value == {"top_2": 0}
    assert fed(meters.Mean(), ([],), (5, 0)).value == 0


def changed(array, index, value):
    array = array.astype(np.result_type(array, value))
    array[index] = value
    return array


SCORES, LABELS = batch(4)
HOT = np.eye(7)[LABELS]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ((SCORES[0], LABELS), "scores must have rank 2"),
        ((SCORES, HOT[None]), "target must have rank 1 or 2"),
        ((SCORES, LABELS[:3]), "4 rows, but target has 3"),
        ((SCORES, HOT[:, :5]), "7 classes, but target has 5"),
        ((SCORES[:, :1], LABELS * 0), "only 1 class, .*binary classifier"),
        ((SCORES[:, :0], LABELS * 0), "only 0 classes, but topk has 2"),
        ((SCORES, changed(LABELS, 3, 7)), r"target\[3\].* 0 to 6, not 7"),
        ((SCORES, changed(LABELS, 3, -1)), "not -1"),
        ((SCORES, changed(LABELS, 3, 0.5)), "not 0.5"),
        ((SCORES, changed(LABELS, 3, np.nan)), "not nan"),
        ((SCORES, changed(HOT, (3, 2), -1)), r"target\[3, 2\] must be from 0 to 1"),
        ((SCORES, changed(HOT, (3, 2), np.inf)), "not inf"),
        ((SCORES, 2 * HOT), "from 0 to 1, not 2"),
        ((changed(SCORES, (3, 5), np.nan), LABELS), r"scores\[3, 5\] is NaN"),
        ((changed(SCORES, (3, 5), np.nan), HOT * 0), r"scores\[3, 5\] is NaN"),
        ((SCORES.astype(complex), LABELS), "real numbers, not complex128"),
        ((SCORES, None), "target must be a tensor"),
        (([[1, 2], [3]], [0, 1]), "does not make a tensor"),
        ((SCORES, LABELS, [True]), "each of the 4 rows"),
        ((SCORES, LABELS, [1, 1, 1, 2]), r"mask\[3\]"),
    ],
)
def test_bad_batch_is_refused_with_its_cause_and_changes_nothing(arguments, cause):
    meter = fed(meters.RecallAtK((1, 2)), batch(5))
    before = meter.state_dict()
    with pytest.raises(ferry.InvalidArgument, match=cause):
        meter.update(*arguments)
    assert meter.state_dict() == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (([1, np.nan],), "element 1 is NaN"),
        ((np.inf,), "infinite"),
        (([1, 2], [1, -1]), "not negative, not -1"),
        (([1, 2], [1, 2, 3]), "shape of value"),
        ((1, [1, 2]), "shape of value"),
        ((1e308, 1e308), "overflow"),
        (("1",), "real numbers"),
        (([1, 2], 1, [True]), "each of the 2 rows"),
    ],
)
def test_mean_refuses_with_the_cause_and_changes_nothing(arguments, cause):
    meter = fed(meters.Mean(), (3, 2))
    before = meter.state_dict()
    with pytest.raises(ferry.InvalidArgument, match=cause):
        meter.update(*arguments)
    assert meter.state_dict() == before


def test_list_of_losses_may_have_gradients_and_any_dtype():
    import torch

    losses = [torch.tensor(1.0, requires_grad=True), torch.tensor(2.0, dtype=torch.bfloat16), 6]
    assert fed(meters.Mean(), (losses,)).value == 3


def test_topk_may_be_a_tensor_without_axes():
    assert meters.Accuracy(np.array(5)).topk == (5,)


def test_mean_leaves_masked_rows_out():
    meter = meters.Mean()
    meter.update([[1, 2], [np.nan, 0], [3, 4]], [[1, 1], [9, 9], [2, 4]], [1, 0, 1], is_train=True)
    assert meter.value == 25 / 8


@pytest.mark.parametrize("topk", [(), 0, (1, -5), 2**70, range(1, 130)])
def test_impossible_topk_is_refused(topk):
    with pytest.raises(ferry.InvalidArgument, match="topk"):
        meters.Accuracy(topk)
    with pytest.raises(AssertionError, match="topk"):
        classy_meters.AccuracyMeter(topk)


@pytest.mark.parametrize("topk", [1.0, "1,5", [True], None])
def test_topk_must_be_ints(topk):
    with pytest.raises(TypeError, match="topk"):
        meters.Accuracy(topk)


def test_validate_wants_every_k_below_the_class_count():
    meters.Accuracy((1, 5)).validate((None, 6), (None,))
    with pytest.raises(ferry.InvalidArgument, match="below the 5 classes"):
        meters.Accuracy((1, 5)).validate((8, 5), (8, 5))


@pytest.mark.parametrize(("is_train", "clips"), [(True, 2), (False, 3)])
@pytest.mark.parametrize("dtype", FLOATS)
def test_video_scores_are_the_mean_of_its_clips(is_train, clips, dtype):
    scores, labels = batch(30 * clips)[0].astype(dtype), batch(30)[1]
    means = scores.astype(np.float64).reshape(30, clips, 7).mean(axis=1)
    for target in labels.repeat(clips), np.eye(7)[labels.repeat(clips)]:
        meter = meters.VideoAccuracy((1, 3), clips_per_video_train=2, clips_per_video_test=3)
        meter.update(scores, target, is_train=is_train)
        assert meter.value == by_definition("accuracy", (1, 3), means, labels)


def test_video_with_mixed_labels_or_split_by_the_batch_is_refused():
    meter = meters.VideoAccuracy(1, 1, 2)
    for arguments, cause in [
        ((SCORES, [0, 0, 1, 2]), "rows 2 and 3 .* labels differ"),
        ((SCORES, np.eye(7)[[0, 0, 1, 2]]), "labels differ"),
        ((SCORES[:3], [0, 0, 1]), "splits a video"),
        ((SCORES, [0, 0, 1, 1], [1, 1, 1, 0]), "splits a video"),
        ((changed(SCORES, (3, 0), np.nan), [0, 0, 1, 1]), "video at row 2 is NaN"),
    ]:
        with pytest.raises(ferry.InvalidArgument, match=cause):
            meter.update(*arguments)
    meter.update(SCORES, [-1, 5, -1, 5], mask=[0, 1, 0, 1])
    assert meter.state_dict()["unsynced"]["rows"] == 1


def test_counts_are_exact_past_two_to_the_24():
    meter, many = meters.Accuracy(), 2**40
    tally = {"rows": many, "weight": many, "sums": [many]}
    meter.load_state_dict(meter.state_dict() | {"synced": tally})
    fed(meter, ([[1, 0]], [0]), ([[1, 0]], [1])).sync_state()
    assert meter.state_dict()["synced"] == {
        "rows": many + 2,
        "weight": many + 2,
        "sums": [many + 1],
    }


def test_threads_that_update_and_sync_lose_nothing():
    meter, given = meters.Accuracy((1, 5)), batch(64, classes=500)

    def work(_):
        for _ in range(50):
            meter.update(*given)
            meter.sync_state()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(work, range(4)))
    assert meter.state_dict()["synced"]["rows"] == 4 * 50 * 64
    assert meter.value == by_definition("accuracy", (1, 5), *given)


@pytest.mark.parametrize("kind", [*KINDS.values(), *map(CLASSY.get, KINDS)])
def test_one_logit_and_targets_above_1_are_refused_but_rounding_is_not(kind):
    meter = kind([1])
    with pytest.raises((ferry.InvalidArgument, AssertionError), match="only 1 class"):
        meter.update([[5.0], [3.0]], [0, 0])
    with pytest.raises((ferry.InvalidArgument, AssertionError), match="from 0 to 1, not 2"):
        meter.update([[1, 0]], [[2, 0]])
    meter.update([[1, 0]], [[1 + 2**-7, 0]])
    assert meter.value == {"top_1": 1}


def test_sync_with_no_group_refuses_a_larger_world(monkeypatch):
    meter = fed(meters.Mean(), (3,))
    monkeypatch.setenv("WORLD_SIZE", " 2 ")
    with pytest.raises(ferry.FailedPrecondition, match="WORLD_SIZE is 2"):
        meter.sync_state()
    monkeypatch.setenv("WORLD_SIZE", "1")
    meter.sync_state()
    assert meter.state_dict()["synced"]["sums"] == [3]
    with pytest.raises(TypeError, match="from_torch"):
        meter.sync_state("world")


VERSION_1, VERSION_2 = (
    json.loads((HERE / "data" / f"meter-v{version}.json").read_text()) for version in (1, 2)
)
PICKLE_1 = bytes.fromhex(
    "800495ff000000000000008c1274656e736f7266657272792e6d65746572738c0d566964656f4163637572616379"
    "9329817d288c0776657273696f6e4b018c056d657465728c0e766964656f5f61636375726163798c04746f706b5d"
    "284b014b02658c0f636c6970735f7065725f766964656f5d284b014b02658c0673796e6365647d288c04726f7773"
    "4b038c067765696768744740080000000000008c0473756d735d28473ff000000000000047400000000000000065"
    "758c08756e73796e6365647d288c04726f77734b018c06776569676874473ff00000000000008c0473756d735d28"
    "470000000000000000473ff000000000000065758c08696e5f646f75627489757d86622e"
)


def test_version_1_state_and_pickle_stay_readable():
    meter = meters.VideoAccuracy((1, 2), 1, 2)
    meter.load_state_dict(VERSION_1)
    for each in meter, pickle.loads(PICKLE_1):
        assert type(each) is meters.VideoAccuracy
        assert each.value == {"top_1": 0.25, "top_2": 0.75}
        assert each.state_dict() == VERSION_2 | {"sources": [mock.ANY]}
    assert b"tensorferry.meters" in pickle.dumps(meter)
    assert b"tensorferry._" not in pickle.dumps(meter)


def test_version_2_state_stays_readable():
    meter = meters.VideoAccuracy((1, 2), 1, 2)
    meter.load_state_dict(VERSION_2)
    assert meter.value == {"top_1": 0.25, "top_2": 0.75}
    assert meter.state_dict() == VERSION_2


def test_state_survives_json_torch_and_value_files(tmp_path):
    import torch

    state = fed(meters.RecallAtK((1, 2)), (SCORES, SCORES / 3)).state_dict()
    torch.save(state, tmp_path / "torch")
    ferry.save(tmp_path / "ferry", state)
    for loaded in [
        json.loads(json.dumps(state, allow_nan=False)),
        torch.load(tmp_path / "torch", weights_only=True),
        ferry.load(tmp_path / "ferry"),
    ]:
        meter = meters.RecallAtK((1, 2))
        meter.load_state_dict(loaded)
        assert meter.state_dict() == state


class Named(meters.Accuracy):
    def __init__(self, name):
        super().__init__((1, 2))
        self.name = name


def test_copies_keep_their_class_attributes_and_counts_and_are_independent():
    for meter in Named("val"), classy_meters.RecallAtKMeter([2]):
        fed(meter, batch(5))
        for twin in pickle.loads(pickle.dumps(meter)), copy.copy(meter), copy.deepcopy(meter):
            assert (type(twin), twin.name, twin.topk) == (type(meter), meter.name, meter.topk)
            assert twin.state_dict() == meter.state_dict() != fed(twin, batch(1)).state_dict()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"meter": "accuracy"}, "another kind of meter: accuracy"),
        ({"topk": [1, 3]}, r"topk \(1, 3\).* topk \(1, 2\)"),
        ({"clips_per_video": [1, 4]}, "1 or 4 clips"),
        ({"version": 3}, "version 3"),
        ({"version": 2}, '"sources" is missing or damaged'),
        ({"version": 2, "sources": [{"id": -1}]}, '"sources" is missing or damaged'),
        ({"version": 2, "sources": VERSION_2["sources"] * 10}, '"sources" is missing or damaged'),
        ({"version": 2, "sources": []}, "do not add up"),
        ({"version": None}, "no meter's state"),
        ({"topk": list(range(1, 999))}, '"topk" is missing or damaged'),
        ({"synced": None}, '"synced" is missing or damaged'),
        ({"unsynced": {"rows": -1, "weight": 0, "sums": [0, 0]}}, '"unsynced"'),
        ({"unsynced": {"rows": 1, "weight": 1, "sums": [0]}}, '"unsynced"'),
        ({"unsynced": {"rows": 1, "weight": 1, "sums": [0, np.inf]}}, '"unsynced"'),
    ],
)
def test_foreign_or_damaged_state_is_refused_and_changes_nothing(change, cause):
    meter = fed(classy_meters.VideoAccuracyMeter((1, 2), 1, 2), (SCORES, LABELS, True))
    before = meter.state_dict()
    with pytest.raises(ferry.InvalidArgument, match=cause):
        meter.load_state_dict(VERSION_1 | change)
    with pytest.raises(AssertionError, match=cause):
        meter.set_classy_state(VERSION_1 | change)
    assert meter.state_dict() == before


@pytest.mark.parametrize("name", CLASSY)
def test_classy_meter_comes_from_a_config_and_takes_its_keywords(name):
    meter = CLASSY[name].from_config({"name": name, "topk": [1], "clips_per_video_test": 2})
    meter.update(model_output=[[0, 1]], target=[1], is_train=True, sample=None)
    assert (meter.name, meter.value) == (name, {"top_1": 1})
