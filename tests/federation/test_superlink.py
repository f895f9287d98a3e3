import runpy

import tomli_w

from hushfleet.job import Checkpoint, TrainedModel
from hushfleet.ml import export
from simulation import Simulation
from support import CLASSES, ROOT, hushfleet, write_site

APPS = {"serverapp": "hushfleet_cloud.server_app:app", "clientapp": "hushfleet_edge.client_app:app"}


def test_the_same_apps_run_on_a_stock_superlink(tmp_path):
    """Each message costs seconds there, so this is the shortest job: one private round."""
    fleet = Simulation(tmp_path, [write_site(tmp_path / f"s{n}", n, 160) for n in range(3)])
    data = {"channels": [*"xyz"], "label": "activity", "classes": CLASSES, "window": 16}
    job = {
        "data": data | {"ranges": dict.fromkeys("xyz", (-3, 3))},
        "model": {"filters": 8, "blocks": 1},
        "training": {"rounds": 1},
    }
    (tmp_path / "job.toml").write_text(tomli_w.dumps(job))
    path = tmp_path / "job.checkpoint"
    command = "train", "job.toml", "--epsilon", 3, "--superlink", path
    hushfleet(*command, cwd=tmp_path)

    runpy.run_path(str(ROOT / "bench/peers/superlink.py"))["run"](
        tmp_path / "flower",
        APPS,
        {"checkpoint": str(path)},
        [f'settings="{context.node_config["settings"]}"' for context in fleet.contexts.values()],
        lambda: Checkpoint.load(path).ended,
    )
    assert "epsilon 3" in hushfleet(*command, cwd=tmp_path).stdout
    model = TrainedModel.load(fleet.owner.model_path)
    assert [report.devices for report in model.rounds] == [3]
    assert model.weights != export.initial_weights(model.job_config)
