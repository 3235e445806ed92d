"""The survey: extract each model once, then score every pair beside its untrained twins."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import pandas as pd
from etils import epath

from prh_jax.analysis import gallery, mapping
from prh_jax.analysis.alignment import Null, Side
from prh_jax.analysis.corrections import holm
from prh_jax.backend import cluster, memory, runtime
from prh_jax.metrics import repeats, reuse
from prh_jax.settings.known_metrics import is_directed
from prh_jax.studies.runs import Run, open_run
from prh_jax.studies.survey import (
    baselines,
    differences,
    examples,
    inputs,
    library,
    pairs,
    report,
    scores,
    sizes,
)
from prh_jax.studies.survey.config import SurveyConfig
from prh_jax.studies.survey.library import Entry, Library, Model
from prh_jax.studies.survey.store import digest
from prh_jax.workdir import provenance
from prh_jax.workdir.tables import Tables

Pair = tuple[str, str]
# The two sides of a pair, for each seed of its twins.
Replicates = list[tuple[Entry, Entry]]
_PAIRS_WITH_EXAMPLES = 2


def run(config: SurveyConfig, workdir: epath.PathLike) -> None:
    runtime.leave_room_for_torch()
    # A mistake in the table or in a model's name is found before the workdir is touched.
    given = inputs.read(config) if config.models else None
    user_scores, notes = scores.read(config.scores if given else "", config.models)
    with open_run(config, workdir) as run:
        if given is None:
            from prh_jax.studies.survey import toy  # scikit-learn takes a second to import

            config, models = toy.write(config, run.path)
            given = inputs.read(config, models)
            user_scores, notes = scores.read(config.scores, [model.name for model in models])
        run.note(*given.notes, *notes)
        plain, notes = baselines.compute(given.samples, given.models if config.baselines else [])
        run.note(*notes)
        widths = {each.name: each.widths for each in given.models}
        widths |= {each.name: tuple(x.shape[1] for x in each.layers.values()) for each in plain}
        sizes.check(config, len(given.samples), widths)
        gathered = library.gather(run, config, given, plain)
        # A sample that one model shows to be repeated is so for all, and they share one null.
        found = {
            x.name: repeats.find([*gathered[x.name].trained.load().values()]) for x in given.models
        }
        null, notes = given.null.with_repeats(found)
        run.note(*notes)
        survey = Survey(run, config, given, null, gathered)
        models_table = survey.describe(user_scores)
        run.use_data(digest([*survey.identity(), models_table.to_csv()]))

        parts = [part for kind in config.preprocess for part in survey.parts(kind)]
        calibration = pd.concat(part["calibration"] for part in parts if "calibration" in part)
        parts.append({"models": models_table, "summary": _summary(calibration, config)})
        run.finish([*parts, {"left_out": given.left_out}], report.build)


def _summary(calibration: pd.DataFrame, config: SurveyConfig) -> pd.DataFrame:
    rows = calibration[
        (calibration["state_a"] == "trained") & (calibration["state_b"] == "trained")
    ]
    names = rows["metric"] + ", " + rows["model_a"] + " and " + rows["model_b"]
    names = names.where(rows["preprocess"] == "none", names + ", " + rows["preprocess"])
    return pd.DataFrame({"quantity": names, "seed": config.seed, "value": rows["score"]})


def _labelled(tables: Tables, **keys: Any) -> Tables:
    return {
        name: table.assign(**keys)
        for name, table in tables.items()
        if name not in pairs.PRIVATE_TABLES
    }


@dataclasses.dataclass
class Survey:
    """Each stage depends on its own pair and metric alone, so a larger survey can reuse it."""

    run: Run
    config: SurveyConfig
    given: inputs.Inputs
    null: Null
    models: dict[str, Model]

    @property
    def names(self) -> list[str]:
        return list(self.models)

    @property
    def baselines(self) -> list[str]:
        return [name for name, model in self.models.items() if model.trained.facts["baseline"]]

    def identity(self) -> list[Any]:
        entries = (x for model in self.models.values() for x in (model.trained, *model.twins))
        return [[each.digest for each in entries], self._labels("residualize")]

    def _facts(self) -> pd.DataFrame:
        return pd.DataFrame([model.trained.facts for model in self.models.values()], self.names)

    def describe(self, user_scores: pd.DataFrame) -> pd.DataFrame:
        table = self._facts()
        user_scores = user_scores.reindex(self.names)
        if "parameters" in user_scores:
            table["parameters"] = user_scores["parameters"].fillna(table["parameters"])
        table = table.join(user_scores.drop(columns="parameters", errors="ignore"))
        return table.rename_axis("model").reset_index()

    def _labels(self, kind: str) -> str:
        labels = [self.null.groups, self.null.blocks, self.null.exclude]
        labels += self.given.confounds.values() if kind == "residualize" else []
        folds = self.config.num_folds if kind == "residualize" else None
        return digest([self.null.name, folds, *(None if x is None else x.tolist() for x in labels)])

    def _stage(
        self,
        name: str,
        features: Library,
        replicates: Replicates,
        compute: Callable[[list[tuple[Side, Side]]], Tables],
        *depends_on: Any,
    ) -> Tables:
        """`compute(sides)`, unless it has been done for these features and settings."""
        config, kind, (a, b) = self.config, features.kind, replicates[0]
        key = [[x[:3] for pair in replicates for x in pair], kind, self._labels(kind), *depends_on]
        key += [config.seed, dataclasses.asdict(config.analysis)]
        states = " and ".join(dict.fromkeys((a.state, b.state)))
        title = f"{name}, {a.model} and {b.model}, {states}"
        title += "" if kind == "none" else f", {kind}"

        def loaded() -> Tables:
            return compute([(features.side(x), features.side(y)) for x, y in replicates])

        return self.run.stage(title, loaded, key=key)

    def _pairs(self, metric: str = "mutual_knn") -> list[Pair]:
        pairs_of = itertools.permutations if is_directed(metric) else itertools.combinations
        return list(pairs_of(self.names, 2))

    def _is_of_models(self, pair: Pair) -> bool:
        return not set(pair) & set(self.baselines)

    def _trained(self, pair: Pair) -> Replicates:
        return [(self.models[pair[0]].trained, self.models[pair[1]].trained)]

    def _controls(self, pair: Pair) -> list[Replicates]:
        """Twins against twins, then each model against the other's twins, as far as there are any.

        A feature file with no twin is set against the other's in the state "given".
        """
        if not self._is_of_models(pair):
            return []
        a, b = (self.models[name] for name in pair)
        own_a, own_b = (x.trained if x.twins else x.trained._replace(state="given") for x in (a, b))
        controls = [
            list(zip(a.twins, b.twins, strict=False)),
            [(own_a, twin) for twin in b.twins],
            [(twin, own_b) for twin in a.twins],
        ]
        return [each for each in controls if each]

    def _code(self, metric: str) -> list[str]:
        return [metric, cluster.from_leader(lambda: provenance.analysis_digest([metric]))]

    def _scored(
        self, features: Library, metric: str
    ) -> tuple[dict[Pair, Tables], dict[Pair, list[Tables]]]:
        """Each pair's tables, and those of its controls."""
        compute = functools.partial(
            pairs.score, metric=metric, null=self.null, config=self.config, baselines=self.baselines
        )
        code, every = self._code(metric), self._pairs(metric)

        def score(replicates: Replicates) -> Tables:
            return self._stage(metric, features, replicates, compute, code)

        with reuse.layers_remembered(memory.available().free / 8):
            trained = {pair: score(self._trained(pair)) for pair in every}
            return trained, {pair: [*map(score, self._controls(pair))] for pair in every}

    def _metric(self, features: Library, metric: str) -> Iterator[Tables]:
        trained, controls = self._scored(features, metric)
        seed, kind = self.config.seed, features.kind
        rows = pd.concat([each["calibration"] for each in trained.values()], ignore_index=True)
        rows = rows.join(pd.DataFrame(pairs.gain(trained[x], controls[x], seed) for x in trained))
        rows["gain_p_corrected"] = holm(rows["gain_p_corrected"].to_numpy(float))
        # Pairs with a baseline are kept out of the counts, and so out of the correction.
        counted = np.array([*map(self._is_of_models, trained)])
        rows.loc[counted, "p_corrected"] = pairs.corrected(
            [*itertools.compress(trained.values(), counted)]
        )
        grids = pd.concat(each["alignment"] for each in trained.values())
        yield {"alignment": grids, "calibration": rows}
        yield from itertools.chain.from_iterable(controls.values())
        contests = [*map(pairs.digest, trained.values())]
        tested = self.run.stage(
            f"{metric}, differences" + ("" if kind == "none" else f", {kind}"),
            differences.between,
            self.names,
            self.baselines,
            trained,
            seed,
            key=[self.names, self.baselines, seed, self._code(metric), contests],
        )
        table = tested["differences"]
        table.insert(3, "metric", metric)
        yield {"differences": table}

    def _maps(self, features: Library) -> Iterator[Tables]:
        """Maps for each pair of models, and for its first control."""
        config = self.config

        def compute(sides: list[tuple[Side, Side]]) -> Tables:
            options: dict[str, Any] = {"folds": config.num_folds, "seed": config.seed}
            table = mapping.evaluate(
                *sides[0], config.map_kinds, groups=self.null.blocks, **options
            )
            return {"maps": table}

        key = [config.map_kinds, config.num_folds, self._code("mutual_knn")]
        every = [*filter(self._is_of_models, self._pairs())]
        controls = [x for pair in every for x in self._controls(pair)[:1]]
        for replicates in (*map(self._trained, every), *controls):
            yield self._stage("maps", features, replicates[:1], compute, key)

    def _at_best_layers(self, features: Library, best: pd.DataFrame) -> Iterator[Tables]:
        """For the first metric's best layers: the gallery's size, and some samples' neighbours."""
        config, samples, null = self.config, self.given.samples, self.null
        facts = self._facts()
        wanted = {*filter(self._is_of_models, self._pairs())}
        best = best[[x in wanted for x in zip(best["model_a"], best["model_b"], strict=True)]]
        across = best["model_a"].map(facts["modality"]) != best["model_b"].map(facts["modality"])
        # That two language models agree is no surprise, so pairs across modalities come first.
        ranked = best.assign(across=across, excess=best["score"] - best["chance"])
        shown = []
        for place, row in enumerate(
            ranked.sort_values(["across", "excess"], ascending=False).itertuples()
        ):
            pair = self._trained((row.model_a, row.model_b))
            key = [row.point_a, row.point_b, self._code("mutual_knn")]

            def by_size(sides: list[tuple[Side, Side]], row: Any = row) -> Tables:
                ((a, b),) = sides
                table = gallery.by_size(a.layers[row.point_a], b.layers[row.point_b], null, config)
                names = ("model_a", "model_b", "point_a", "point_b")
                return {"gallery_sizes": table.assign(**{x: getattr(row, x) for x in names})}

            def nearest(sides: list[tuple[Side, Side]], row: Any = row) -> Tables:
                ((a, b),) = sides
                return examples.side_by_side(
                    a.only(row.point_a), b.only(row.point_b), samples, null, config
                )

            yield self._stage("gallery sizes", features, pair, by_size, key)
            if place < _PAIRS_WITH_EXAMPLES:
                found = self._stage("neighbours", features, pair, nearest, key, digest(samples.ids))
                shown.append(found["neighbours"])
        table = examples.with_texts(pd.concat(shown), samples, facts["column"].to_dict())
        if pictures := examples.thumbnails(set(table["id"]), samples):
            self.run.attach("thumbnails.npz", pictures)
        yield {"neighbours": table}

    def parts(self, kind: str) -> list[Tables]:
        """All the tables for one kind of preprocessing."""
        features, config = Library(kind, self.config, self.given, self.null), self.config
        with reuse.neighbours_remembered():
            parts = [part for metric in config.metrics for part in self._metric(features, metric)]
            if kind == config.preprocess[0]:
                parts += self._at_best_layers(features, parts[0]["calibration"])
            parts += self._maps(features) if config.map_kinds else []
        return [_labelled(part, readout="pooled", preprocess=kind) for part in parts]
