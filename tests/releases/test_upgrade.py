"""Did the upgrade change my model? A run that was recorded with torch 2.8, against the same run on this release."""

import json

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

import gradproof as gp
from tests.cases.tools import ROOT, passes, scaled

ON_2_8 = ROOT / "tests/traces/stored/v1-torch-2.8"


def run(path, change=lambda model: None, decay=0.01):
    """The run behind the stored trace. Its numbers come from formulas, so that no generator can change them."""
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.0, activation=nn.GELU(), batch_first=True)
    model = nn.Sequential(nn.Embedding(11, 8), layer, nn.Linear(8, 11))
    for index, weight in enumerate(model.parameters()):
        places = torch.arange(weight.numel(), dtype=torch.float64) + index
        weight.data = places.square().sin().view_as(weight).float() / 2
    change(model)
    optimizer = torch.optim.AdamW(model.parameters(), weight_decay=decay)
    with gp.record(model, path, optimizer=optimizer):
        for ids in (torch.arange(28) ** 3 % 11).view(2, 2, 7):
            F.cross_entropy(model(ids[:, :-1]).mT, ids[:, 1:]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 0.5)
            optimizer.step()
            optimizer.zero_grad()
    return path


def test_the_same_run_passes_and_the_notes_name_both_releases(tmp_path):
    assert '"torch":"2.8.0' in json.dumps(json.loads((ON_2_8 / "step-000000/step.json").read_text()), separators=",:")
    report = passes(gp.diff(ON_2_8, run(tmp_path)))
    forward = [row["resolution"] or 0.0 for row in report.coverage if row["phase"] == "forward"]
    # The report's resolution covers the gradients too. They are coarser, and must still show the 1% that is planted.
    assert len(report.drift) == 2 and max(forward) < 1e-3 and report.resolution < 5e-3
    assert torch.__version__ == "2.8.0" or f"{torch.__version__} in the candidate" in " ".join(report.notes)


def wrong_backward(model):
    model[1].linear2.register_forward_hook(lambda module, args, output: scaled(1.01)(output))


FAULTS = {
    ("forward", "1.norm2"): {"change": lambda model: setattr(model[1].norm2, "eps", 1e-3)},
    ("forward", "1.activation"): {"change": lambda model: setattr(model[1].activation, "approximate", "tanh")},
    ("backward", "1.linear2"): {"change": wrong_backward},
    ("update", None): {"decay": 0.0},
}


@pytest.mark.parametrize(("phase", "site"), FAULTS)
def test_a_fault_between_them_is_named(phase, site, tmp_path):
    report = gp.diff(ON_2_8, run(tmp_path, **FAULTS[phase, site]))
    assert [(finding.step, finding.phase, finding.site) for finding in report.findings] == [(0, phase, site)], report


def can_store(dtype):
    try:
        safetensors.torch.load(safetensors.torch.save({"probe": torch.empty(2, dtype=dtype)}))
    except (KeyError, ValueError, safetensors.SafetensorError):
        return False
    return True


@pytest.mark.parametrize("dtype", [torch.uint16, torch.uint64, torch.float8_e5m2fnuz, torch.bits16], ids=str)
def test_a_dtype_that_cannot_be_stored_costs_only_its_tensor(dtype, tmp_path):
    def change(model):
        model.register_buffer("table", torch.zeros(16, dtype=torch.uint8).view(dtype))

    trace = gp.open_trace(run(tmp_path, change))
    notes = " ".join(passes(gp.diff(tmp_path, tmp_path)).notes)
    assert trace.steps == [0, 1] and trace.update(1, "2.bias").any()
    if "table" in trace.parameters(0):
        assert "left out" not in notes
    else:
        assert not can_store(dtype) and f"{str(dtype).removeprefix('torch.')} were left out" in notes
