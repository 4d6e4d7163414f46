"""`reporting=private`: what the public folder holds, what it costs, and that it is drawn once."""

import json
import re
import shutil
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from scipy.stats import norm

import fedmeta
from fedmeta.config.compose import compose_run, restore
from fedmeta.core.errors import ConfigError
from fedmeta.core.progress import Progress
from fedmeta.experiment import simulation
from fedmeta.federation.server.reporting import ClientRow, client_rows, draw_models, draw_statistics
from fedmeta.privacy import BudgetError, Ledger, samplers
from fedmeta.release import ReleasedModel
from fedmeta.reports.public import models as public_models
from fedmeta.reports.public.page import write_public
from fedmeta.storage.folder import RunFolder

SEED = 987654321
SITE = "<img src=x onerror=alert(1)>"
SHORT = ["reporting=private", "reporting.episodes=1", "pretrain.rounds=1", "attack=none"]


def config(*overrides):
    return compose_run(["experiment=smoke", "reporting=private", *overrides]).config


@pytest.fixture(scope="module")
def reported(smoke, tmp_path_factory):
    """Twelve clients, whose attacker is screened out."""
    home = tmp_path_factory.mktemp("reported")
    settings = ["federation.clients=12", "data.imbalance=0.5", "aggregation.max_norm=3"]
    settings += ["reporting=private", "reporting.episodes=1", f"reporting.sites=['{SITE}',b]"]
    settings += ["eval.episodes=1", "eval.every=0", "eval.adapters=[finetune]", f"seed={SEED}"]
    places = [f"ledger.path={home / 'ledger.json'}", f"out={home / 'run'}"]
    return RunFolder(fedmeta.run([*smoke, *settings, *places], quiet=True).folder)


def statistics_of(config, rows, rounds):
    return draw_statistics(config.reporting, rows, rounds, sees_updates=True)


def published(folder):
    return json.loads((folder.public / "statistics.json").read_text())


def publish(tmp_path, settings, rows, training=None):
    folder, budget = RunFolder(tmp_path), dict.fromkeys(["total_epsilon", "spent_epsilon"], 1)
    record = {"statistics": statistics_of(settings, rows, 10), "training": training}
    budget |= dict.fromkeys(["total_delta", "spent_delta"], 0)
    folder.write_reporting(record | {"budget": budget, "clients": list(map(vars, rows))})
    write_public(folder, settings)
    return published(folder)


def test_a_clients_rounds_fold_into_one_row():
    rounds = [
        {"clients": [0, 1], "norms": {"0": 1.0, "1": 2.0}},
        {"clients": [0], "norms": {"0": 3.0, "1": 8.0}},
    ]
    assert client_rows(3, rounds, {1: 0.9}, {0: 30, 1: 40}) == [
        ClientRow(sent=2, admitted=2, norm=2, accuracy=None, examples=30),
        ClientRow(sent=2, admitted=1, norm=5, accuracy=0.9, examples=40),
        ClientRow(sent=0, admitted=0, norm=None, accuracy=None, examples=None),
    ]


@pytest.mark.parametrize("mechanism", ["laplace", "geometric", "staircase", "gaussian"])
def test_a_huge_epsilon_gives_the_true_figures_and_the_parts_add_up(mechanism):
    rows = [ClientRow(10, 9, 2, 0.95, 5), ClientRow(5, 5, 99, 0.7, 5), ClientRow(0, 0, *[None] * 3)]
    settings = config("reporting.epsilon=1e6", f"reporting.mechanism={mechanism}")
    release = statistics_of(settings, rows, 10)
    answers = release["answers"]
    parts = [*answers.values(), *release["models"].values()]
    values = {name: answer["value"] for name, answer in answers.items()}
    assert values.pop("accuracy_histogram") == pytest.approx([0, 1, 0, 1, 1], abs=0.03)
    expected = {"participation": 0.5, "mean_accuracy": 1.65 / 2, "mean_update_norm": 7 / 2}
    assert values == pytest.approx(expected, abs=0.03)
    for key in ("epsilon", "delta"):
        total = sum(Fraction(part[key]) for part in parts)
        assert release[key] * (1 - 1e-15) <= total <= release[key]
    assert (release["delta"] > 0) == (mechanism == "gaussian")


def test_the_noise_hides_one_whole_client():
    rows = [ClientRow(5, 5, 2.5, 0.5, 5)] * 200
    settings = config("reporting.mechanism=geometric", "reporting.models=false")
    draws = [statistics_of(settings, rows, 10)["answers"] for _ in range(150)]
    # A quarter of epsilon = 1 each. One client spans the range, or moves two counts.
    for name, true, scale in [("participation", 0.5, 4 / 200), ("mean_update_norm", 2.5, 20 / 200)]:
        errors = [abs(draw[name]["value"] - true) for draw in draws]
        assert np.mean(errors) == pytest.approx(scale, rel=0.45)
    assert draws[0]["participation"]["expected_error"] == pytest.approx(4 / 200)
    assert draws[0]["accuracy_histogram"]["expected_error"] == pytest.approx(8, rel=0.01)


def test_a_huge_epsilon_gives_the_true_models_of_the_clients_that_share(tmp_path):
    rows = [ClientRow(5, 5, 2, 0.4 + size / 10_000, size) for size in (1000, 2000, 4000)]
    rows.append(ClientRow(5, 5, 2, None, 3000))
    models = publish(tmp_path, config("reporting.epsilon=1e6"), rows)["models"]
    line = models["accuracy_by_size"]
    assert (line["slope"], line["intercept"]) == pytest.approx((1e-4, 0.4), rel=0.01)
    density = ReleasedModel.from_document(models["accuracy_density"]["model"])
    expected = norm.pdf(0.6, [0.5, 0.6, 0.8], 0.1).sum() / 3
    assert density.predict([0.6]) == pytest.approx(expected, abs=1e-3)
    assert "changes by +0.01 for each 100" in (tmp_path / "public/index.html").read_text()


@pytest.mark.slow
def test_the_models_margins_hold_for_evenly_spread_sizes(monkeypatch):
    rng = np.random.default_rng(0)
    monkeypatch.setattr(
        samplers,
        "add_laplace",
        lambda values, scale: (rng.laplace(np.array(values, float), float(scale))).tolist(),
    )
    rows = [ClientRow(5, 5, 2, 0.8, size) for size in range(1, 701)]
    draws = [draw_models(rows, 700, epsilon=1 / 6, delta=0) for _ in range(300)]
    for name, point, true in [("accuracy_density", 0.8, 3.989), ("accuracy_by_size", 0, 0.8)]:
        models = [ReleasedModel.from_document(each[name]) for each in draws]
        errors = [abs(model.predict([point])[0] - true) for model in models]
        line = public_models.described(draws[0])["accuracy_by_size"]
        best_case = line["clients_needed"] / len(rows) * public_models.WIDEST_MARGIN
        margin = np.median([model.margin or best_case for model in models])
        assert 0.7 < np.quantile(errors, 0.95) / margin < 1.15


def test_the_models_figure_states_all_that_it_cost(monkeypatch):
    monkeypatch.setattr(public_models, "stamped_png", lambda _, stamp: stamp)
    drawn = draw_models([ClientRow(5, 5, 2, 0.8, 9)], 10, epsilon=0.25, delta=1e-7)
    assert "ε = 0.5, δ = 1e-07 for each" in public_models.figure(public_models.described(drawn))


def test_a_stored_run_without_the_setting_draws_no_models():
    stored = RunFolder(Path(__file__).parents[2] / "storage" / "private").manifest().config
    release = statistics_of(restore(stored), [ClientRow(5, 5, 2, 0.7, 5)] * 4, 10)
    assert "models" not in release
    assert release["answers"]["participation"]["epsilon"] == 0.25


def test_the_public_folder_has_no_seed_path_or_raw_value(reported):
    files = [path for path in reported.public.rglob("*") if path.is_file()]
    assert {str(path.relative_to(reported.public)) for path in files} == {
        "index.html",
        "statistics.json",
    }
    files += reported.decisions.iterdir()
    rows = reported.reporting()["clients"]
    secrets = [str(SEED), str(reported.path.parent), reported.manifest().identity]
    secrets += [repr(row["norm"])[:9] for row in rows]
    for path in files:
        text = re.sub(r"data:image/png[^\"]*", "", path.read_text())
        assert not [secret for secret in secrets if secret in text], path
        is_dp = path.parent == reported.public
        assert ("private for each client" if is_dp else "not differential privacy") in text
        assert SITE not in text or path.suffix == ".json"


def test_only_the_public_folder_is_open_to_others(reported):
    for path in [reported.path, *reported.path.rglob("*")]:
        assert bool(path.stat().st_mode & 0o044) == path.is_relative_to(reported.public), path


def test_drawing_an_older_run_again_takes_its_transparency_report_out_of_public(tmp_path):
    (tmp_path / "public" / "transparency-not-dp").mkdir(parents=True)
    (tmp_path / "public" / "transparency-not-dp" / "notes.txt").write_text("mine")
    publish(tmp_path, config(), [ClientRow(5, 5, 2, 0.7, 5)] * 4)
    assert not (tmp_path / "public" / "transparency-not-dp").exists()
    assert (tmp_path / "transparency-not-dp" / "notes.txt").read_text() == "mine"


def test_the_transparency_report_ignores_all_but_the_order_of_the_private_values(tmp_path):
    """So it cannot tell a reader any count of the histogram, and with it the noise."""
    pages = []
    for name, lowest, step in [("low", 0.1, 0.01), ("spread", 0.5, 0.05)]:
        rows = [
            ClientRow(4, k % 5, step, lowest + step * k / 100, 100 - k % 3) for k in range(1000)
        ]
        publish(tmp_path / name, config("reporting.sites=[a,b]"), rows)
        pages.append(
            [p.read_bytes() for p in sorted((tmp_path / name).glob("transparency-not-dp/*"))]
        )
    assert pages[0] == pages[1]
    assert len(pages[0]) == 2


@pytest.mark.parametrize(
    ("sites", "clients", "shown"),
    [
        ("a,b", 30, {"a", "b"}),
        ("a,b", 18, set()),
        ("a,a,a,a,b,c,d,e", 48, {"a", "(pooled)"}),
        ("a,b,c,d,e,f", 30, set()),  # each site's clients are all alike
    ],
)
def test_no_site_is_shown_that_would_point_to_its_clients(tmp_path, sites, clients, shown):
    rows = [ClientRow(4, 3, 1, [0.5, 0.9, 0.5][k % 3], 100) for k in range(clients)]
    settings = config(f"reporting.sites=[{sites}]")
    publish(tmp_path, settings, rows)
    audit = max((tmp_path / "audit").glob("*.json"), key=lambda path: "pooled" in path.name)
    records = json.loads(audit.read_text())["rule"]
    assert {site for record in records for site in record["public"]} == shown


def test_records_are_pooled_further_if_only_that_passes_the_audit(tmp_path):
    rng = np.random.default_rng(0)
    admitted = 4 - (rng.random(100) < 0.05)
    rows = [ClientRow(4, int(each), 1, rng.random(), int(rng.integers(99))) for each in admitted]
    publish(tmp_path, config("reporting.sites=[a,b,c,d]"), rows)
    assert json.loads((tmp_path / "transparency-not-dp/report.json").read_text())["min_people"] > 5


def test_a_few_clients_get_an_audit_and_no_report(tmp_path):
    rows = [ClientRow(4, k, 1, k / 10, 100 + k % 2) for k in range(4)]
    publish(tmp_path, config(), rows)
    assert {path.name for path in (tmp_path / "public").iterdir()} == {
        "index.html",
        "statistics.json",
    }
    assert len(json.loads((tmp_path / "audit/PRIVATE-audit.json").read_text())["rule"]) == 4
    assert "too few" in str(write_public(RunFolder(tmp_path), config()))


def test_the_decisions_are_announced_within_the_fidelity_and_audited_apart(reported):
    rows = reported.reporting()["clients"]
    assert [row["sent"] - row["admitted"] for row in rows] == [0] * 11 + [1]
    assert len({row["examples"] for row in rows}) > 6
    report = json.loads((reported.decisions / "report.json").read_text())
    assert (report["public"], report["private"]) == ([], ["data size", "local accuracy"])
    audit = json.loads((reported.audit / "PRIVATE-audit.json").read_text())
    assert min(record["true"][0] for record in audit["rule"]) < 1
    for record in audit["rule"]:
        assert abs(record["true"][0] - record["announced"][0]) <= 0.1 + 1e-9


def test_few_clients_are_said_to_be_too_few_and_enough_are_not(reported, tmp_path):
    assert "Too few clients (12)" in published(reported)["warnings"][0]
    assert "(12) for the density" in published(reported)["warnings"][1]
    row = ClientRow(5, 5, 2, 0.7, 5)
    some = publish(tmp_path, config(), [row] * 144)
    assert not some["statistics"]["accuracy_histogram"]["too_noisy"]
    assert [each["too_noisy"] for each in some["models"].values()] == [True, True]
    needed = max(each["clients_needed"] for each in some["models"].values())
    assert not publish(tmp_path, config(), [row] * (needed + 1))["warnings"]


@pytest.mark.parametrize("seeded", [False, True])
def test_the_epsilons_add_up_only_with_secret_training(reported, tmp_path, seeded):
    assert published(reported)["total"] is None
    assert "That is a condition" in published(reported)["guarantee"]
    training = {"rounds": 3, "sampling_rate": 0.5, "noise_multiplier": 2, "clip": 1, "delta": 1e-5}
    training |= {"seeded": seeded, "epsilon": None if seeded else 4, "epsilon_if_secret": 4}
    document = publish(tmp_path, config(), [ClientRow(5, 5, 2, 0.7, 5)] * 3, training)
    assert document["total"] == (None if seeded else {"epsilon": 5, "delta": 1e-5})
    assert ("protects nobody" in document["training"]["guarantee"]) == seeded


@pytest.mark.slow
def test_redrawing_and_evaluating_draw_no_noise(reported, content_of, cli):
    ledger = reported.path.parent / "ledger.json"
    before = content_of(reported.public), ledger.read_bytes()
    shutil.rmtree(reported.public)
    assert cli("report", reported.path).returncode == 0
    evaluation = simulation.evaluate(reported.path, ["eval.models=[clean]"], Progress())
    assert (content_of(reported.public), ledger.read_bytes()) == before
    assert not (evaluation.folder / "public").exists()


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
def test_runs_share_their_federations_ledger_and_a_kill_draws_nothing_twice(
    run, monkeypatch, tmp_path
):
    def killed(*_):
        raise KeyboardInterrupt

    settings = [*SHORT, "reporting.epsilon=4"]
    with monkeypatch.context() as patch:
        patch.setattr(RunFolder, "write_reporting", killed)
        with pytest.raises(KeyboardInterrupt):
            run(*settings)
    (path,) = (tmp_path / "user-data").rglob("*.json")
    (drawn,) = Ledger(path).entries()
    folder = RunFolder(simulation.resume(tmp_path / "run0", [], Progress()).folder)
    assert folder.reporting()["statistics"] == drawn.answer

    second = RunFolder(run(*settings, "seed=1", "aggregation=secure").folder)
    assert published(second)["ledger"]["spent_epsilon"] == pytest.approx(8)
    assert "mean_update_norm" not in published(second)["statistics"]
    with pytest.raises(BudgetError, match=r"2\.0 and delta .* left"):
        run(*settings, "seed=2")
    with pytest.raises(ConfigError, match="which no run can change"):
        run(*settings, "ledger.epsilon=50")
    assert len(Ledger(path).entries()) == len(list(tmp_path.glob("run*"))) == 2

    path.unlink()
    with pytest.raises(ConfigError, match="would reset its budget"):
        run(*settings)
    (folder.path / "summary.json").unlink()
    backup = Ledger.create(path, epsilon=10)
    simulation.resume(folder.path, [], Progress())
    assert folder.reporting()["statistics"] == drawn.answer
    assert not backup.entries()


@pytest.mark.usefixtures("no_report")
def test_a_run_whose_budget_went_meanwhile_finishes_and_publishes_nothing(
    run, monkeypatch, tmp_path, caplog
):
    ledger, survey = Ledger.create(tmp_path / "ledger.json", epsilon=1), simulation.survey

    def spend_first(*arguments):
        ledger.spend(epsilon=0.5, purpose="another run")
        return survey(*arguments)

    monkeypatch.setattr(simulation, "survey", spend_first)
    result = run(*SHORT, f"ledger.path={ledger.path}")
    assert result.results
    assert not (result.folder / "public").exists()
    assert "no public folder" in caplog.text
    assert ledger.balance().spent_epsilon == 0.5


@pytest.mark.parametrize(
    "setting",
    [
        "reporting.epsilon=0",
        "reporting.epsilon=nan",
        "reporting.mechanism=uniform",
        "reporting.accuracy_edges=[0,0.9,0.5,1]",
        "reporting.accuracy_edges=[0.5,1]",
        "reporting.norm_bound=-1",
        "reporting.size_bound=0",
        "reporting.fidelity=1.5",
        "reporting.sites=[a,' ']",
        "data.imbalance=1",
    ],
)
def test_a_bad_setting_is_named(setting):
    with pytest.raises(ConfigError, match=setting.partition("=")[0]):
        config(setting)
