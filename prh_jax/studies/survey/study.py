"""The survey: extract each model once, then score every pair beside its untrained twins.

`read` chooses the samples, `features.gather` extracts or opens each model's features,
`Cache.side` loads and preprocesses them, and `pairs.score` turns two of them into `pairs.Scores`.
"""

import dataclasses
import itertools
import json
from collections.abc import Callable, Iterator
from typing import Any

import pandas as pd
from etils import epath

from prh_jax import array_bytes
from prh_jax.analysis import gallery, mapping
from prh_jax.analysis.alignment import Side
from prh_jax.analysis.explanation import tables as explained
from prh_jax.backend import memory, process
from prh_jax.metrics import repeats, reuse
from prh_jax.settings.known_metrics import is_directed
from prh_jax.studies.model_features import baselines, features, inputs, pairs
from prh_jax.studies.model_features.features import Features, Model
from prh_jax.studies.model_features.pairs import Pair
from prh_jax.studies.model_features.sources import Source
from prh_jax.studies.result import Result
from prh_jax.studies.runs import Run, open_run
from prh_jax.studies.survey import examples, labels, report, scores, sizes
from prh_jax.studies.survey.config import SurveyConfig
from prh_jax.studies.survey.preprocessing import Cache
from prh_jax.workdir import tables
from prh_jax.workdir.tables import Tables

# A pair of trained models alone, or a control's pair once for each seed of its twins.
Replicates = list[tuple[Features, Features]]
_PAIRS_WITH_EXAMPLES = 2


def read(config: SurveyConfig, models: list[Source] | None = None) -> inputs.Inputs:
    """Reads the table and opens `config.models`, unless `models` are given in their place."""
    samples = inputs.read_table(config, config.models)
    models = models or [
        inputs.resolve(name, samples, config, config.untrained, name in config.batches)
        for name in config.models
    ]
    confounds = config.confounds if "residualize" in config.preprocess else ()
    return inputs.check(config, samples, models, confounds)


def _read_with_scores(
    config: SurveyConfig, models: list[Source] | None = None
) -> tuple[inputs.Inputs, pd.DataFrame]:
    """`read`, and the user's own numbers for those models."""
    given = read(config, models)
    numbers, notes = scores.read(config.scores, [model.name for model in given.models])
    return given._replace(notes=[*given.notes, *notes]), numbers


def run(config: SurveyConfig, workdir: epath.PathLike) -> Result:
    process.leave_room_for_torch()
    # A mistake in the table or in a model's name is found before the workdir is touched.
    checked = _read_with_scores(config) if config.models else None
    with open_run(config, workdir) as run:
        if checked is None:
            from prh_jax.studies.survey import toy  # scikit-learn takes a second to import

            checked = _read_with_scores(*toy.write(config, run.path))
        given, user_scores = checked
        plain, notes = baselines.compute(given.samples, given.models if config.baselines else [])
        run.note(*given.notes, *notes)
        widths = {x.name: x.widths for x in given.models} | {x.name: x.widths for x in plain}
        sizes.check(config, len(given.samples), widths)
        chooses = any(len(model.widths) != 1 for model in given.models)
        units = given.null.units(len(given.samples))
        mapping.require_rows(config.map_kinds, units, chooses, config.seed)
        models = features.gather(
            run, config, given, given.models, plain, config.twins * config.untrained
        )

        # Samples that any one model shows to be duplicates are shuffled together for every pair.
        names = [model.name for model in given.models if not inputs.reads_classes(model)]
        null, notes = given.null.with_repeats(
            {name: repeats.find([*models[name].trained.load().values()]) for name in names}
        )
        given = given._replace(null=null)
        run.note(*notes)
        facts = _describe(models, user_scores)
        digests = [x.digest for model in models.values() for x in (model.trained, *model.twins)]
        run.use_data(array_bytes.digest(digests, given.digest(confounds=True), facts.to_csv()))

        made = tables.concat(
            [Survey(run, config, given, models, facts, kind).tables() for kind in config.preprocess]
        )
        made["models"] = facts.rename_axis("model").reset_index()
        made["summary"] = _summary(made["calibration"], config.seed)
        return run.finish([made, {"left_out": given.left_out}], report.build)


def _describe(models: dict[str, Model], given: pd.DataFrame) -> pd.DataFrame:
    """`models.csv`, indexed by model. The `given` scores may override a count of parameters."""
    table = pd.DataFrame([model.trained.facts for model in models.values()], list(models))
    if "parameters" in given:
        table["parameters"] = given["parameters"].reindex(table.index).fillna(table["parameters"])
    return table.join(given.drop(columns="parameters", errors="ignore"))


def _summary(calibration: pd.DataFrame, seed: int) -> pd.DataFrame:
    rows = calibration[pairs.is_trained(calibration)]
    names = rows["metric"] + ", " + rows["model_a"] + " and " + rows["model_b"]
    names = names.where(rows["preprocess"] == "none", names + ", " + rows["preprocess"])
    return pd.DataFrame({"quantity": names, "seed": seed, "value": rows["score"]})


@dataclasses.dataclass
class Survey:
    """All the comparisons after one `kind` of preprocessing.

    A stage is keyed by its own features and settings, so a survey with more models reuses it.
    """

    run: Run
    config: SurveyConfig
    given: inputs.Inputs
    models: dict[str, Model]
    facts: pd.DataFrame
    kind: str

    def __post_init__(self) -> None:
        config, residualizes = self.config, self.kind == "residualize"
        self.cache = Cache(self.kind, config, self.given)
        self.baselines = list(self.facts.index[self.facts["baseline"]])
        self.model_pairs = list(itertools.combinations(self.facts.index.drop(self.baselines), 2))
        self._settings = [self.kind, config.seed, dataclasses.asdict(config.analysis)]
        self._settings += [self.given.digest(residualizes), config.num_folds * residualizes]
        self._suffix = "" if self.kind == "none" else f", {self.kind}"

    def tables(self) -> Tables:
        config = self.config
        with reuse.neighbours_remembered():
            parts = [self._metric(metric) for metric in config.metrics]
            if self.kind == config.preprocess[0]:
                parts += self._at_best_layers(parts[0]["calibration"])
            if config.map_kinds:
                parts += self._maps()
        keys = {"readout": "pooled", "preprocess": self.kind}
        return {name: table.assign(**keys) for name, table in tables.concat(parts).items()}

    def _title(self, name: str, a: Features, b: Features) -> str:
        states = " and ".join(dict.fromkeys((a.state, b.state)))
        return f"{name}, {a.model} and {b.model}, {states}{self._suffix}"

    def _key(self, replicates: Replicates, *settings: Any) -> list[Any]:
        """A stage's cache key: the digests of these features, and every setting that matters."""
        used = [(x.model, x.state, x.digest) for pair in replicates for x in pair]
        return [used, self._settings, settings]

    def _stage(
        self, name: str, compute: Callable[..., Tables], a: Features, b: Features, *settings: Any
    ) -> Tables:
        """Runs `compute(side_a, side_b, *settings)`. A stored result spares loading the sides."""
        return self.run.stage(
            self._title(name, a, b),
            lambda: compute(self.cache.side(a), self.cache.side(b), *settings),
            key=self._key([(a, b)], *settings),
            metrics=(),
        )

    def _trained(self, pair: Pair) -> tuple[Features, Features]:
        return self.models[pair[0]].trained, self.models[pair[1]].trained

    def _controls(self, pair: Pair) -> list[Replicates]:
        """Twins against twins, then each model against the other's twins, where there are any.

        A feature file with no twins is compared with the other model's, in the state "given".
        """
        if set(pair) & set(self.baselines):
            return []
        a, b = (self.models[name] for name in pair)
        own_a, own_b = (x.trained if x.twins else x.trained._replace(state="given") for x in (a, b))
        controls = [
            list(zip(a.twins, b.twins, strict=False)),
            [(own_a, twin) for twin in b.twins],
            [(twin, own_b) for twin in a.twins],
        ]
        return [each for each in controls if each]

    def _score(self, replicates: Replicates, metric: str) -> pairs.Scores:
        def compute() -> tuple[Tables, bytes]:
            sides = [(self.cache.side(a), self.cache.side(b)) for a, b in replicates]
            return pairs.score(sides, metric, self.given.null, self.config, self.baselines).packed()

        title, key = self._title(metric, *replicates[0]), self._key(replicates)
        return pairs.Scores.unpacked(*self.run.stage_with_npz(title, compute, key, [metric]))

    def _metric(self, metric: str) -> Tables:
        """One metric's rows of `alignment.csv`, `calibration.csv` and `differences.csv`."""
        pairs_of = itertools.permutations if is_directed(metric) else itertools.combinations
        every, seed = list(pairs_of(self.models, 2)), self.config.seed
        is_drawn = (metric, self.kind) == (self.config.metrics[0], self.config.preprocess[0])
        with reuse.layers_remembered(memory.available().free / 8):
            trained = {pair: self._score([self._trained(pair)], metric) for pair in every}
            curves = [self._layers(pair, trained[pair], metric) for pair in every if is_drawn]
            controls = {
                pair: [self._score(x, metric) for x in self._controls(pair)] for pair in every
            }
        tested = self.run.stage(
            f"{metric}, differences{self._suffix}",
            lambda: pairs.differences(trained, list(self.models), self.baselines, metric, seed),
            key=self._key([self._trained(pair) for pair in every], self.baselines),
            metrics=[metric],
        )
        made = pairs.tabulate(trained, controls, self.baselines, seed)
        return made | tested | tables.concat(curves)

    def _layers(self, pair: Pair, scored: pairs.Scores, metric: str) -> Tables:
        """The intervals of the report's curves by layer."""
        a, b = self._trained(pair)

        def compute() -> Tables:
            sides = self.cache.side(a), self.cache.side(b)
            return pairs.along_layers(*sides, scored, self.given.null, self.config)

        title, key = self._title(f"layers, {metric}", a, b), self._key([(a, b)])
        return self.run.stage(title, compute, key=key, metrics=[metric])

    def _maps(self) -> Iterator[Tables]:
        """Linear maps between each pair of models, and between the sides of its first control."""

        def fit(a: Side, b: Side, kinds: tuple[str, ...], folds: int) -> Tables:
            groups, seed = self.given.null.blocks, self.config.seed
            return {"maps": mapping.evaluate(a, b, kinds, groups=groups, folds=folds, seed=seed)}

        controls = [x[0] for pair in self.model_pairs for x in self._controls(pair)[:1]]
        for a, b in (*map(self._trained, self.model_pairs), *controls):
            yield self._stage("maps", fit, a, b, self.config.map_kinds, self.config.num_folds)

    def _gallery_sizes(self, a: Side, b: Side, point_a: str, point_b: str) -> Tables:
        table = gallery.by_size(a.layers[point_a], b.layers[point_b], self.given.null, self.config)
        keys = {"model_a": a.model, "model_b": b.model, "point_a": point_a, "point_b": point_b}
        return {"gallery_sizes": table.assign(**keys)}

    def _neighbours(self, a: Side, b: Side, point_a: str, point_b: str) -> Tables:
        return examples.side_by_side(a.only(point_a), b.only(point_b), self.given, self.config)

    def _at_best_layers(self, calibration: pd.DataFrame) -> Iterator[Tables]:
        """At each pair's best layers: mutual kNN by gallery size, and some samples' neighbours."""
        named = pd.MultiIndex.from_frame(calibration[["model_a", "model_b"]])
        best = calibration[pairs.is_trained(calibration) & named.isin(self.model_pairs)]
        shown, ranked = [], pairs.ranked(best, self.facts["modality"])
        for place, row in enumerate(ranked.itertuples()):
            a, b = self._trained((row.model_a, row.model_b))
            yield self._stage("gallery sizes", self._gallery_sizes, a, b, row.point_a, row.point_b)
            if place < _PAIRS_WITH_EXAMPLES:
                found = self._stage("neighbours", self._neighbours, a, b, row.point_a, row.point_b)
                shown.append(found["neighbours"])
        real = ranked[ranked["p_corrected"] <= self.config.analysis.alpha]
        made = self._explained(real.iloc[0]) if self.config.explain and len(real) else {}
        samples, table = self.given.samples, pd.concat(shown)
        texts = examples.texts(table["id"], samples, table["model"].map(self.facts["column"]))
        made["neighbours"] = table.assign(text=texts)
        ids = {*made["neighbours"]["id"], *made.get("explained_samples", {"id": ()})["id"]}
        if pictures := examples.thumbnails(ids, samples):
            self.run.attach("thumbnails.npz", pictures)
        yield made

    def _explained(self, best: pd.Series) -> Tables:
        """What the pair that leads the report agrees and disagrees about."""
        (a, b), samples = self._trained((best["model_a"], best["model_b"])), self.given.samples
        points, metrics = [best["point_a"], best["point_b"]], self.config.metrics[:1]

        def compute() -> Tables:
            first, second = self.cache.side(a).only(points[0]), self.cache.side(b).only(points[1])
            about = labels.of(samples), samples.ids, labels.words(samples)
            made = explained.of_pair(first, second, self.given.null, self.config, *about)
            if made:
                shown = made["explained_samples"]
                shown["text"] = examples.texts(shown["id"], samples, [None] * len(shown))
            return made

        cells = [(name, column.cells) for name, column in samples.columns.items()]
        key = self._key([(a, b)], points, metrics, array_bytes.digest(json.dumps(cells)))
        return self.run.stage(self._title("explanation", a, b), compute, key=key, metrics=metrics)
