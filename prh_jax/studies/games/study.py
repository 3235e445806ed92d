"""Do two transformers, trained on two encodings of the same games, hold one representation?"""

import functools
import itertools
from collections.abc import Callable
from operator import methodcaller

import numpy as np
import pandas as pd
from etils import epath

from prh_jax.analysis import Comparison, Representation, alignment, probing
from prh_jax.analysis.alignment import Rows, Side
from prh_jax.backend import threads
from prh_jax.models.transformer import probe_points
from prh_jax.studies.game_models import data, legality, networks, reading, sizes
from prh_jax.studies.game_models.data import Dataset
from prh_jax.studies.game_models.networks import Network
from prh_jax.studies.game_rules import checks
from prh_jax.studies.game_rules.encoding import tokenise
from prh_jax.studies.game_rules.world import Games, World, board_ids, fact_features
from prh_jax.studies.games import report
from prh_jax.studies.games.config import GamesConfig, TicTacToeConfig
from prh_jax.studies.result import Result
from prh_jax.studies.runs import open_run
from prh_jax.workdir import tables
from prh_jax.workdir.tables import Tables

# Returns, for each readout, the activations of the two trained networks and then of the two
# untrained. It is a function so that a run whose stages are all stored runs no network.
Sides = Callable[[], dict[str, list[Side]]]

_EXAMPLES = 5
# How many positions `_legal_moves` scores. Each costs a forward pass for every legal move.
_LEGAL_POSITIONS = 256
# In a world whose games end sooner than `move`, or begin in few ways, no decision is compared.
_FEWEST_UNDECIDED = 64


@checks.blaming()
def run(config: GamesConfig, workdir: epath.PathLike) -> Result:
    """Trains both models for each seed, analyses them, and writes the tables and the report."""
    # These two come first, so that a refused run leaves no workdir behind.
    at_once = check_memory(config)
    dataset = data.load(config)
    world, games = dataset.world, dataset.held_out[: config.num_games]
    undecided = reading.undecided_games(dataset.held_out, config.move)[: config.num_games]
    with open_run(config, workdir) as run:
        run.note(*dataset.notes)
        if not dataset.is_built_in:
            run.use_own_code()
        parts, unscored = [_examples(dataset, games)], functools.partial(run.stage, metrics=())
        for seed, pair in networks.pairs(run, config, dataset, at_once):
            sides = functools.cache(functools.partial(_read, pair, games))
            parts += [
                unscored(f"competence seed{seed}", _competence, pair, games, config),
                unscored(f"legal moves seed{seed}", _legal_moves, pair, games),
                unscored(f"probes seed{seed}", _probe, sides, world, games, config),
                unscored(f"facts seed{seed}", _facts, sides, world, games, config),
                run.stage(f"alignment seed{seed}", _align, sides, config),
                run.stage(f"calibration seed{seed}", _calibrate, sides, dataset, games, config),
            ]
            if len(undecided) >= max(_FEWEST_UNDECIDED, 4 * config.analysis.k):
                parts.append(run.stage(f"decision seed{seed}", _decide, pair, undecided, config))
        parts.append(_summarise(tables.concat(parts), dataset, config))
        return run.finish(parts, report.build, optimum=dataset.least_loss, world=dataset.describe())


def check_memory(config: GamesConfig) -> int:
    """Refuses a run that does not fit. Returns how many seeds should train side by side."""
    encodings, points = data.encodings_of(config), probe_points(config.model.layers)
    # Two readouts of two networks, trained and untrained, and those of a pair as it is read.
    return sizes.check(config, encodings, [config.model.width], points, 12, config.num_samples)


def _read(pair: list[Network], games: Games) -> dict[str, list[Side]]:
    read = []
    for step in (None, 0):
        read += threads.concurrently(methodcaller("read", games, step), pair)
    return {readout: [each[readout] for each in read] for readout in read[0]}


def _examples(dataset: Dataset, games: Games) -> Tables:
    """A few games for the report, from the shortest to the longest, as text and as pixels."""
    by_length = np.unique(dataset.world.lengths(games), return_index=True)[1]
    spread = np.linspace(0, len(by_length) - 1, min(_EXAMPLES, len(by_length))).round()
    chosen = games[by_length[spread.astype(int)]].astype(int)
    spelled = {each.name: each.spell(tokenise(each, chosen)) for each in dataset.encodings}
    pixels = [
        (each.name, *place, shade)
        for each in dataset.encodings
        if (pictures := each.draw(chosen)) is not None
        for place, shade in np.ndenumerate(np.asarray(pictures, float))
    ]
    pictures = pd.DataFrame(pixels, columns=["model", "game", "row", "column", "shade"])
    return {"games": pd.DataFrame(spelled), "pictures": pictures}


def _competence(pair: list[Network], games: Games, config: GamesConfig) -> Tables:
    legal = threads.concurrently(methodcaller("legal_share", games, config.num_samples), pair)
    rows = [
        {
            **each.trained.keys,
            "eval_loss": each.trained.history["eval_loss"].iloc[-1],
            "legal_share": share,
        }
        for each, share in zip(pair, legal, strict=True)
    ]
    history = pd.concat([each.trained.history for each in pair])
    return {"training": history, "competence": pd.DataFrame(rows)}


def _legal_moves(pair: list[Network], games: Games) -> Tables:
    """At a random turn of each game, the probability that a model writes a legal move next."""
    world, games = pair[0].encoding.world, games[:_LEGAL_POSITIONS]
    played = np.random.default_rng(pair[0].seed).integers(world.lengths(games))
    any_move = legality.legal_after(world, games, played).mean()
    rows = []
    for each in pair:
        moves = legality.LegalMoves.of(each.encoding, games, played)
        for state, step in (("trained", None), ("untrained", 0)):
            model, params = each.trained.model, each.trained.params(step)
            found = moves.probability(model, params) if moves else np.nan
            rows.append({**each.trained.keys, "state": state, "legal_probability": found})
    return {"legal_moves": pd.DataFrame(rows).assign(random_move=any_move, n=len(games))}


def _probe(sides: Sides, world: World, games: Games, config: GamesConfig) -> Tables:
    board = world.states(games)[:, -1].reshape(len(games), -1)
    groups = {"plain": None, "grouped": board_ids(board)}
    parts = [
        probing.probe_points(
            side, board, groups[folds], config.probe.num_folds, config.probe.c
        ).assign(readout=readout, target="final_board")
        for readout, folds in itertools.product(config.readouts, config.probe.folds)
        for side in sides()[readout]
    ]
    return {"probes": pd.concat(parts)}


def _facts(sides: Sides, world: World, games: Games, config: GamesConfig) -> Tables:
    """Each point against each fact by CKA. In kNN, a fact of few values would give only ties."""
    facts = Side("facts", "untrained", sides()["mean"][0].seed, fact_features(world, games))
    grids = [
        alignment.grid(side, facts, "cka", config).assign(readout=readout)
        for readout in config.readouts
        for side in sides()[readout]
    ]
    return {"facts": pd.concat(grids)}


def _align(sides: Sides, config: GamesConfig) -> Tables:
    parts = []
    for readout, start in itertools.product(config.readouts, (0, 2)):
        a, b = pair = sides()[readout][start : start + 2]
        grids = alignment.by_metric(functools.partial(alignment.grid, a, b, config=config), config)
        diagnoses = [alignment.diagnose(side, config, i) for i, side in enumerate(pair)]
        made = {"alignment": pd.concat(grids), "diagnostics": pd.concat(diagnoses)}
        parts.append({name: table.assign(readout=readout) for name, table in made.items()})
    return tables.concat(parts)


def _representation(trained: Side, untrained: Side, raw: Side, count: int) -> Representation:
    """A network's activations, with its untrained and raw-input controls, on `count` games."""
    layers, before, inputs = (
        {point: x[:count] for point, x in side.layers.items()} for side in (trained, untrained, raw)
    )
    return Representation(trained.model, layers, before, inputs["input"], trained.seed, raw.model)


def _comparison(metric: str, count: int, lengths: Rows | None, config: GamesConfig) -> Comparison:
    """Chooses layers on the first half of the games. With `lengths`, only equal ones swap."""
    return Comparison(
        metric,
        groups=lengths,
        choose_on=np.arange(count) < count // 2,
        settings=config.analysis,
        seed=config.seed,
        null_name="rows" if lengths is None else "length",
    )


def _calibrate(sides: Sides, dataset: Dataset, games: Games, config: GamesConfig) -> Tables:
    """The best pair of points under two nulls: permuting all games, or only those of one length."""
    seed = sides()["mean"][0].seed
    raw = [networks.raw_tokens(each, games, seed) for each in dataset.encodings]
    count = len(games) // 2 * 2  # halves of one size share their compiled programs
    pairs = {}
    for readout in config.readouts:
        trained, untrained = sides()[readout][:2], sides()[readout][2:]
        pairs[readout] = list(map(_representation, trained, untrained, raw, [count] * 2))

    def calibrate(metric: str) -> pd.DataFrame:
        parts = []
        for lengths in (None, dataset.world.lengths(games[:count])):
            comparison = _comparison(metric, count, lengths, config)
            parts += [comparison.headline(*pair).assign(readout=x) for x, pair in pairs.items()]
        return pd.concat(parts)

    return {"calibration": pd.concat(alignment.by_metric(calibrate, config))}


def _decide(pair: list[Network], games: Games, config: GamesConfig) -> Tables:
    """The best pair of residual points, at the token that decides the move after `config.move`."""
    games, models = games[: len(games) // 2 * 2], []
    for network in pair:
        reader = reading.Reader(network.encoding, games, config.move)
        trained, untrained = (
            reader.read(network, step).sides["decision"] for step in (network.trained.steps, 0)
        )
        raw = Side(f"{trained.model}_tokens", "untrained", 0, {"input": reader.tokens_seen()})
        models.append(_representation(trained, untrained, raw, len(games)))
    lengths = pair[0].encoding.world.lengths(games)

    def calibrate(metric: str) -> pd.DataFrame:
        return _comparison(metric, len(games), lengths, config).headline(*models)

    scores = pd.concat(alignment.by_metric(calibrate, config))
    return {"decision": scores.assign(readout="decision")}


def _summarise(made: Tables, dataset: Dataset, config: GamesConfig) -> Tables:
    rows, optimum = [], dataset.least_loss
    for row in made["competence"].itertuples():
        rows.append((f"{row.model} held-out loss (optimum {optimum:.4f})", row.seed, row.eval_loss))
        rows.append((f"{row.model} legal share of samples", row.seed, row.legal_share))
    if not isinstance(config, TicTacToeConfig):  # that study's summary has no such rows
        for row in made["legal_moves"].itertuples():
            name = f"{row.model} probability of a legal move, {row.state}"
            rows.append((name, row.seed, row.legal_probability))
    by_point = made["probes"].groupby(
        ["readout", "folds", "model", "state", "seed", "point"], sort=False
    )
    best = by_point["accuracy"].mean().groupby(level=list(range(5)), sort=False).max()
    for (readout, folds, model, state, seed), accuracy in best.dropna().items():
        rows.append((f"{model} best probe, {state} ({readout}, {folds})", seed, accuracy))
    within_length = made["calibration"].query("null == 'length'")
    for row in within_length[within_length["model_a"] == dataset.encodings[0].name].itertuples():
        name = f"{row.metric} over chance within length, {row.state_a} ({row.readout})"
        rows.append((name, row.seed_a, row.score - row.chance))
    return {"summary": pd.DataFrame(rows, columns=["quantity", "seed", "value"])}
