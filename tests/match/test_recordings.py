"""Real recordings against CUPTI's own node ids, as recorded and as other profilers and programs would leave them."""

import gzip
import json
import random

import pytest

from kernelmark.analyse.coverage import coverage
from kernelmark.api import loading as pipeline
from kernelmark.formats.chrome.reader import read_trace
from kernelmark.formats.labels.reader import read_labels
from kernelmark.match.join import label_trace
from kernelmark.match.order import record_orders
from kernelmark.model.errors import KernelmarkError
from kernelmark.model.labelled import Match
from tests.match.simulate import matches, texts
from tests.support.environment import RECORDINGS

NAMES = sorted(path.name.split(".")[0] for path in RECORDINGS.glob("*.truth.json.gz"))
every_recording = pytest.mark.parametrize("name", NAMES)


class Recording:
    def __init__(self, name, folder):
        self.name, self.path = name, folder / "trace.json"
        self.original = RECORDINGS / f"{name}.trace.json.gz"
        self.labels = read_labels(RECORDINGS / f"{name}.labels.json.gz")
        self.truth = json.loads(gzip.decompress((RECORDINGS / f"{name}.truth.json.gz").read_bytes()))
        events = json.loads(gzip.decompress(self.original.read_bytes()))["traceEvents"]
        self.calls = [event for event in events if event.get("cat") == "cuda_runtime"]
        self.gpu = [event for event in events if event.get("cat") in ("kernel", "gpu_memcpy", "gpu_memset")]
        for event, truth in zip(self.gpu, self.truth["events"], strict=True):
            event["truth"] = truth

    def add_record_order(self):
        for graph, order in zip(self.labels.graphs, self.truth["record_order"], strict=True):
            graph.record_order = order

    def add_ids(self, packed):
        for event in self.gpu:
            exec_id = 2 + 3 * event["truth"]["graph"]
            event["args"] |= {"graph id": exec_id, "graph node id": event["truth"]["node"] + packed * (exec_id << 32)}

    def trace(self):
        self.path.write_text(json.dumps({"traceEvents": self.calls + self.gpu}))
        return read_trace(self.path)

    def label(self):
        return label_trace(self.trace(), self.labels)

    def true_labels(self):
        return [event["truth"]["label"] or "" for event in self.gpu]

    def knowable_labels(self):
        if self.name == "identical_graphs":
            return [""] * len(self.gpu)
        return [label.split("/expert")[0] for label in self.true_labels()]

    def assert_never_wrong(self, labelled):
        found = zip(texts(labelled), labelled.attribution.graph, labelled.attribution.node, strict=True)
        for (text, graph, node), event in zip(found, self.gpu, strict=True):
            assert not text or f"{event['truth']['label']}/".startswith(f"{text}/")
            assert graph in (-1, event["truth"]["graph"])
            assert node in (-1, event["truth"]["node"])


@pytest.fixture
def recording(name, tmp_path):
    return Recording(name, tmp_path)


@every_recording
def test_as_recorded(recording, name):
    labelled = pipeline.load(recording.original, RECORDINGS / f"{name}.labels.json.gz")
    recording.assert_never_wrong(labelled)
    assert texts(labelled) == recording.knowable_labels()
    assert labelled.replays.whole.all()
    assert ["ambiguous" in text for text in labelled.warnings] == [True] * (
        name in ("twin_branches", "identical_graphs")
    )


@every_recording
@pytest.mark.parametrize("key", [lambda e: e["ts"], lambda e: (e["tid"], e["ts"]), lambda e: -e["ts"]])
def test_a_sorted_file_is_matched_by_structure_despite_a_record_order(recording, key):
    recording.add_record_order()
    recording.gpu.sort(key=key)
    labelled = recording.label()
    assert texts(labelled) == recording.knowable_labels()
    assert Match.RECORD_ORDER not in matches(labelled)


@pytest.mark.parametrize("name", ["twin_branches", "branches_40", "branches_300"])
@pytest.mark.parametrize("saved_again", [False, True])
def test_record_order_is_exact_in_the_profilers_own_order(recording, saved_again):
    recording.add_record_order()
    labelled = label_trace(recording.trace() if saved_again else read_trace(recording.original), recording.labels)
    assert texts(labelled) == recording.true_labels()
    assert set(matches(labelled)) == {Match.RECORD_ORDER}


@every_recording
@pytest.mark.parametrize("packed", [False, True])
def test_ids_are_exact_and_give_the_record_order(recording, name, packed):
    recording.add_ids(packed)
    if name == "identical_graphs":
        for index, graph in enumerate(recording.labels.graphs):
            graph.exec_ids = [2 + 3 * index]
    trace = recording.trace()
    labelled = label_trace(trace, recording.labels)
    assert texts(labelled) == recording.true_labels()
    assert set(matches(labelled)) == {Match.NODE_ID}
    assert record_orders(labelled) == {}
    trace.arrival_order = True
    assert record_orders(labelled) == dict(enumerate(recording.truth["record_order"]))


@every_recording
@pytest.mark.parametrize("seed", range(2))
def test_a_lost_record_shifts_nothing(recording, seed):
    recording.add_record_order()
    del recording.gpu[random.Random(seed).randrange(len(recording.gpu))]
    labelled = recording.label()
    recording.assert_never_wrong(labelled)
    pairs = zip(texts(labelled), recording.knowable_labels(), strict=True)
    assert sum(len(text) < len(knowable) for text, knowable in pairs) <= 3
    assert (~labelled.replays.whole).sum() == 1
    assert any("missing" in text for text in labelled.warnings)


@pytest.mark.parametrize("name", ["llama_infer", "resnet18_train", "branches_300", "branches_40"])
def test_heavy_losses_in_every_replay(recording):
    rng = random.Random(0)
    recording.gpu = [event for event in recording.gpu if rng.random() > 0.2]
    labelled = recording.label()
    recording.assert_never_wrong(labelled)
    assert (labelled.attribution.node >= 0).mean() > 0.85


@every_recording
def test_without_launch_events(recording):
    recording.calls = []
    labelled = recording.label()
    assert texts(labelled) == recording.knowable_labels()
    assert (labelled.replays.call == -1).all()


@every_recording
def test_times_rounded_to_microseconds(recording):
    for event in recording.gpu:
        event["ts"], event["dur"] = int(event["ts"]), int(event["dur"])
    random.Random(0).shuffle(recording.gpu)
    labelled = recording.label()
    recording.assert_never_wrong(labelled)
    pairs = zip(texts(labelled), recording.knowable_labels(), strict=True)
    assert sum(text == knowable for text, knowable in pairs) >= 0.95 * len(recording.gpu)


@pytest.mark.parametrize("name", ["llama_infer"])
def test_the_tail_of_a_replay_could_be_of_any_layer(recording):
    recording.gpu, recording.calls = recording.gpu[300:], []
    labelled = recording.label()
    recording.assert_never_wrong(labelled)
    assert labelled.replays.whole.tolist() == [False, True, True]
    assert texts(labelled)[97:] == recording.true_labels()[97:]
    assert all(texts(labelled))


def test_the_labels_of_another_recording_are_refused():
    with pytest.raises(KernelmarkError, match=r"No graph in .*resnet18_train.* fits any of the 3 replays in .*llama"):
        pipeline.load(RECORDINGS / "llama_infer.trace.json.gz", RECORDINGS / "resnet18_train.labels.json.gz")


@pytest.mark.parametrize("name", ["resnet18_train"])
def test_coverage_is_that_of_the_truth(recording):
    found = coverage(label_trace(read_trace(recording.original), recording.labels))
    outside = [round(event["dur"] * 1000) for event in recording.gpu if not event["truth"]["label"]]
    assert found.total.sum_ns == sum(round(event["dur"] * 1000) for event in recording.gpu)
    assert {why: (part.events, part.sum_ns) for why, part in found.unlabelled.items()} == {
        "outside_scopes": (len(outside), sum(outside))
    }
    assert found.sentence == (
        "97.2% of graph time is labelled (1,110 of 1,140 events); 2.8% was captured outside every scope."
    )


@pytest.mark.parametrize("name", ["identical_graphs", "twin_branches", "batch_sizes"])
def test_a_labelled_trace_gives_the_same_result_and_can_label_another(recording, name, cli, tmp_path):
    del recording.gpu[5]
    first = recording.label()
    output = tmp_path / "labelled.json"
    assert cli("annotate", recording.path, "-a", RECORDINGS / f"{name}.labels.json.gz", "-o", output).status == 0
    second = pipeline.load(output)
    assert texts(second) == texts(first) == texts(pipeline.load(recording.path, output))
    assert second.warnings == first.warnings
    assert second.replays.group_names == first.replays.group_names
    assert second.replays.whole.tolist() == first.replays.whole.tolist()
