from copt_service.tracking import Tracker
from copt_service.tracking.links import link_to_runs, recent_experiments, serving

PAGE = "/#/experiments/7/runs?workflowType=machine_learning"


def test_a_link_leads_to_the_server_or_to_copt_ui_and_holds_no_login():
    assert link_to_runs("https://ann:password@mlflow.test/", "7") == f"https://mlflow.test{PAGE}"
    assert link_to_runs("databricks", "7") is None
    with serving("sqlite:////a.db", "http://127.0.0.1:5123"):
        assert link_to_runs("sqlite:////a.db", "7") == f"http://127.0.0.1:5123{PAGE}"
        assert link_to_runs("sqlite:////b.db", "7") == f"http://127.0.0.1:5000{PAGE}  (after `copt ui`)"
    assert link_to_runs("sqlite:////a.db", "7").endswith("(after `copt ui`)")


def test_the_newest_experiment_is_listed_first_and_a_dataset_sent_twice_appears_once(mlflow_store, tmp_path):
    tracker = Tracker(tmp_path, "the newest", mlflow_store.tracking_uri)
    tracker.start("experiment", "the newest")
    for _ in range(2):
        tracker.dataset("experiment", "arm demonstrations", tmp_path / "arm.npz", "f" * 64, {"episodes": 3})
    assert tracker.close()
    parent = mlflow_store.get_run(tracker.run_id("experiment"))
    assert next(iter(recent_experiments(mlflow_store).items())) == (parent.info.experiment_id, "the newest")
    assert f"/experiments/{parent.info.experiment_id}/runs" in tracker.link()
    assert [used.dataset.name for used in parent.inputs.dataset_inputs] == ["arm demonstrations"]
