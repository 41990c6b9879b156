"""`DataSet` and `Splits`."""

import os
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple, Self, Unpack

import numpy as np
from numpy.typing import NDArray

from datapipe.core.columns import SampleTable
from datapipe.core.errors import DataError
from datapipe.core.fields import create_columns
from datapipe.core.formatting import format_table, truncate_text
from datapipe.core.images import check_layout, get_pixel_scale
from datapipe.core.schema import FieldKind, Schema, format_field
from datapipe.core.tables import add_columns, check_row_counts, select_classes
from datapipe.core.validation import normalize_indices, validate_boolean, validate_integer
from datapipe.devices.frameworks.call_stack import is_called_from
from datapipe.pipeline.batch_plan import BatchPlan, is_encoded
from datapipe.pipeline.batches import Batches, SamplerBatches, SizedBatches
from datapipe.pipeline.compiled_plan import Batch, CompiledPlan
from datapipe.pipeline.distributed import find_shard, synchronize_seed
from datapipe.pipeline.epoch import Shard
from datapipe.pipeline.epoch_tracker import EpochTracker, IterationState
from datapipe.pipeline.image_fields import defer_decoding, omit_unreadable_samples, read_image_sizes
from datapipe.pipeline.options import Options, ResolvedOptions, resolve_options
from datapipe.pipeline.plan_builder import build_batch_plan, find_table_classes
from datapipe.pipeline.sampling import compute_split_mask
from datapipe.pipeline.state import compute_fingerprint, decode_state, encode_state
from datapipe.profiling.stopwatch import Stopwatch


class DataSet:
    """Samples with named fields, returned in batches.

    A batch is `(images, labels)`, the images alone if there are no labels, or a dict if the fields
    were given as one. It belongs to the caller: nothing overwrites it, and writing to it changes
    nothing else. A data set that a method derives from this one shares its memory, and is at the
    start of its first epoch.

    Args:
        images: An array with a sample in each row, or a dict of fields: arrays, lists, `Image`,
            `ClassLabel` or `Array`. A NumPy array is not copied.
        labels: Class indices, strings, one-hot rows, other values for each sample, or None.
        input_layout: "NHWC" or "NCHW", if the shape of the images leaves that ambiguous.
        **options: The keys of `Options`.

    Raises:
        DataError: A field is invalid, or does not suit the options.
        TypeError, ValueError: An option is invalid.

    >>> pixels = np.array([[0, 255], [255, 0], [255, 255]], np.uint8)
    >>> data = DataSet(pixels, ["cat", "dog", "cat"], one_hot=True)
    >>> x, y = data.next_batch(2, shuffle=False)
    >>> x.tolist(), y.tolist(), data.class_names
    ([[0.0, 1.0], [1.0, 0.0]], [[1.0, 0.0], [0.0, 1.0]], ('cat', 'dog'))
    """

    _skipped: Mapping[str, str] = {}
    split_names: tuple[str, ...] = ()  # The splits of the source that `load` read.
    _is_sharded = False  # Whether `shard` was given or found its ranks, even if there is one.

    def __init__(
        self,
        images: Any,
        labels: Any = None,
        *,
        input_layout: str | None = None,
        **options: Unpack[Options],
    ) -> None:
        resolved = resolve_options(options)
        if is_dict := isinstance(images, Mapping):
            if labels is not None:
                raise TypeError("labels must be None with a dict of fields: use the key 'label'")
            values = images
        else:
            values = {"image": images} | ({} if labels is None else {"label": labels})
        table = SampleTable(create_columns(values, input_layout), has_dict_batches=is_dict)
        self._initialize(table, resolved, Shard())

    @classmethod
    def _from_table(cls, table: SampleTable, options: ResolvedOptions) -> Self:
        return object.__new__(cls)._initialize(table, options, Shard())

    def _initialize(self, table: SampleTable, options: ResolvedOptions, shard: Shard) -> Self:
        check_row_counts(table.columns)
        if image_name := table.find_name(FieldKind.IMAGE):
            options = options.translate_recipes(table.columns[image_name].field)
        self._table, self._options, self._plan = table, options, build_batch_plan(table, options)
        stopwatch = Stopwatch()
        stopwatch.estimated_bottleneck = self._plan.estimated_bottleneck
        stopwatch.decoding_advice = self._plan.decoding_advice
        compiled = CompiledPlan(self._plan, options.seed, options.framework)
        self._tracker = EpochTracker(compiled, shard, stopwatch, IterationState())
        self._cached_values: dict[str, Any] = {}
        return self

    def _derive_dataset(self, table: SampleTable, options: ResolvedOptions, shard: Shard) -> Self:
        derived = object.__new__(type(self))
        vars(derived).update(vars(self))
        derived._initialize(table, options, shard)
        derived.stopwatch.load_seconds = self.stopwatch.load_seconds
        return derived

    # Derived data sets.

    def with_options(self, **options: Unpack[Options]) -> Self:
        """Return the same samples with some options changed.

        Args:
            **options: As for the constructor, which also describes the errors.
        """
        updated, shard = self._options.replace_options(options), self._tracker.shard
        if "seed" in options and shard.world_size > 1:
            return self._derive_dataset(self._table, updated, Shard()).shard(*shard)
        return self._derive_dataset(self._table, updated, shard)

    def with_fields(self, /, **values: Any) -> Self:
        """Return the same samples with fields added or replaced. No other field is copied.

        Args:
            **values: For each field, a value for each sample, as in the constructor's dict.

        Raises:
            DataError: A value is invalid, or has another length.
            ValueError: This data set is a shard.
        """
        self._check_not_shard("with_fields")
        table, options = self._get_labeled_table(), self._options
        if self._label_name:  # The table has the names, but rows take their count from the options.
            is_replaced = not values.keys().isdisjoint({"label", self._label_name})
            class_count = None if is_replaced else options.num_classes
            options = options._replace(class_names=None, num_classes=class_count)
        return self._derive_dataset(add_columns(table, create_columns(values)), options, Shard())

    def select_classes(self, classes: Any) -> Self:
        """Return the samples of some classes, which are renumbered in the given order.

        Args:
            classes: Class names or indices.

        Raises:
            DataError: A class is unknown, there are no class labels, or no sample remains.
            ValueError: A class is repeated, or this data set is a shard.
        """
        self._check_not_shard("select_classes")
        if not (name := self._label_name):
            raise DataError("select_classes requires class labels")
        table, mask = select_classes(self._get_labeled_table(), name, classes)
        options = self._options._replace(class_names=None, num_classes=None)
        return self._select_samples(table, options, np.flatnonzero(mask))

    @property
    def _label_name(self) -> str | None:
        name = self._table.find_name(FieldKind.CLASS_LABEL)
        return name if name and self._table.schema[name].kind is FieldKind.CLASS_LABEL else None

    def _get_labeled_table(self) -> SampleTable:
        """Return the table, with the classes that the options define in its label field."""
        if not (name := self._label_name):
            return self._table
        column = self._plan.table.columns[name]
        column = column.replace_field(class_names=self.class_names, class_count=self.num_classes)
        return self._plan.table._replace(columns={**self._plan.table.columns, name: column})

    def for_evaluation(self) -> Self:
        """Return the samples without weights, random transforms or default shuffling in `batches`.

        A random crop becomes a center crop, unless there are `eval_transforms`. With
        on_error="skip", images that are still encoded are checked, and faulty ones are omitted.
        """
        return self._derive_evaluation_set(omit_unreadable_samples(self._table))

    def _derive_evaluation_set(self, table: SampleTable) -> Self:
        options = self._options.for_evaluation(self._plan.evaluation_transforms)
        return self._derive_dataset(table, options, self._tracker.shard)

    def subset(self, indices: Any) -> Self:
        """Return some of the samples, with the same options.

        Args:
            indices: Integers, a slice or a boolean mask.

        Raises:
            IndexError: An index is out of range.
            ValueError: The subset is empty, or this data set is a shard.
        """
        self._check_not_shard("subset")
        sample_indices = normalize_indices(indices, self._table.sample_count)
        return self._select_samples(self._table, self._options, sample_indices)

    def _select_samples(
        self, table: SampleTable, options: ResolvedOptions, sample_indices: NDArray[np.int64]
    ) -> Self:
        if not len(sample_indices):
            raise DataError("the subset is empty")
        if isinstance(options.weights, np.ndarray):
            options = options._replace(weights=options.weights[sample_indices])
        return self._derive_dataset(table.select_samples(sample_indices), options, Shard())

    def split(self, fraction: float, *, seed: int = 0, stratify: bool = False) -> tuple[Self, Self]:
        """Divide the samples at random.

        Args:
            fraction: The size of the first part, between 0 and 1.
            seed: Determines the division, independently of the data set's seed.
            stratify: Whether each class is divided in that proportion too.

        Returns:
            A subset, and the other samples as an evaluation set.

        Raises:
            ValueError: A part is empty, `stratify` finds no class labels, or this is a shard.
        """
        self._check_not_shard("split")
        if isinstance(fraction, str) or not 0 < fraction < 1:
            raise ValueError(f"fraction must lie between 0 and 1, got {fraction!r}")
        class_indices = None
        if validate_boolean("stratify", stratify):
            class_indices = find_table_classes(self._table, self._options.one_hot)
        if stratify and class_indices is None:
            raise DataError("stratify requires class labels")
        seed = validate_integer("seed", seed, 0, 2**64 - 1)
        mask = compute_split_mask(len(self), fraction, seed, class_indices)
        return self.subset(mask), self._derive_evaluation_set(self._table).subset(
            ~mask
        ).for_evaluation()

    def shard(self, rank: int | None = None, world_size: int | None = None) -> Self:
        """Return this process's part of every epoch. In a process group, every rank must call it.

        Args:
            rank, world_size: The defaults come from the process group, or else the environment.

        Raises:
            ValueError: The ranks' seeds or samples differ, or this is a shard already.
        """
        self._check_not_shard("shard")
        shard, options = find_shard(rank, world_size), self._options
        seed = synchronize_seed(
            shard, options.seed, options.is_seed_generated, self._get_fingerprint()
        )
        sharded = self._derive_dataset(self._table, options._replace(seed=seed), shard)
        sharded._is_sharded = rank is not None or shard.world_size > 1
        return sharded

    def _check_not_shard(self, method_name: str) -> None:
        if self._tracker.shard.world_size > 1:
            raise ValueError(
                f"this data set is a shard already: call {method_name}() on the whole one"
            )

    # Iteration.

    def next_batch(self, batch_size: int, fake_data: bool = False, shuffle: bool = True) -> Batch:
        """Return the next samples, continuing into the next epoch when this one ends.

        Args:
            batch_size: The number of samples, at least 1.
            fake_data: Whether to return pixels of 1 and labels of class 0, without advancing.
            shuffle: Takes effect when an epoch starts, so every epoch returns each sample once.
        """
        if type(batch_size) is not int or batch_size < 1:
            batch_size = validate_integer("batch_size", batch_size, 1)
        if fake_data:
            return self._create_fake_batch(batch_size)
        return self._tracker.get_next_batch(batch_size, shuffle)

    def _create_fake_batch(self, batch_size: int) -> Batch:
        compiled = self._tracker.compiled
        with compiled.framework.use_stream(), self._plan.device.select_device():
            arrays = compiled.allocate_outputs(batch_size).arrays
            for array, field in zip(arrays, self._plan.output_schema.values(), strict=True):
                if field.kind is not FieldKind.TEXT:
                    array[...] = field.kind is FieldKind.IMAGE
                if field.shape == (field.class_count,):
                    array[:, 0] = 1
            return compiled.export_batch(arrays)

    def batches(
        self,
        batch_size: int | None = None,
        *,
        shuffle: bool | None = None,
        drop_last: bool = False,
        batch_sampler: Iterable[Any] | None = None,
        progress: bool = False,
    ) -> Batches:
        """Return an iterable with a length. Each pass over it is one whole new epoch.

        Args:
            batch_size: The number of samples in each batch but the last, at least 1.
            shuffle: The default is False for an evaluation set, and True otherwise.
            drop_last: Whether to omit a last batch that is smaller.
            batch_sampler: An iterable of lists of sample indices, in place of the three above.
            progress: Whether to show a progress bar.

        Raises:
            ValueError: An epoch would have no batch.
        """
        progress = validate_boolean("progress", progress)
        if batch_sampler is not None:
            if batch_size is not None or shuffle is not None or drop_last:
                raise ValueError("batch_sampler excludes batch_size, shuffle and drop_last")
            return SamplerBatches(self, batch_sampler, progress)
        return SizedBatches(
            self,
            validate_integer("batch_size", batch_size, 1),
            validate_boolean(
                "shuffle", not self._options.is_evaluation if shuffle is None else shuffle
            ),
            validate_boolean("drop_last", drop_last),
            progress,
        )

    def state_dict(self) -> dict[str, Any]:
        """Return the position in the epochs as JSON values. One rank's state is valid for all."""
        return encode_state(self._get_fingerprint(), self.seed, self._tracker.get_state())

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Adopt a state's seed, and resume from its position with the next call or loop.

        Args:
            state_dict: A result of `state_dict()`.

        Raises:
            DataError: The state is corrupt, or comes from other samples or weights.
        """
        seed, state = decode_state(self._get_fingerprint(), state_dict)
        self._restore_state(self._options._replace(seed=seed, is_seed_generated=False), state)

    def _restore_state(self, options: ResolvedOptions, state: IterationState) -> None:
        self._options, stopwatch = options, self.stopwatch.close_open_timers()
        compiled = CompiledPlan(self._plan, options.seed, options.framework)
        self._tracker = EpochTracker(compiled, self._tracker.shard, stopwatch, state)

    def _get_fingerprint(self) -> Mapping[str, Any]:
        if "fingerprint" not in self._cached_values:
            fingerprint = compute_fingerprint(self._table, self._plan.cumulative_weights)
            self._cached_values["fingerprint"] = fingerprint
        return dict(self._cached_values["fingerprint"])

    def __getstate__(self) -> dict[str, Any]:
        derived_names, options = ("_plan", "_tracker", "_cached_values"), self._options
        attributes = {k: v for k, v in vars(self).items() if k not in derived_names}
        flags = {
            name: getattr(options, name)
            for name in ("is_seed_generated", "is_evaluation", "explicit_names")
        }
        # The copy's next loop is the one that would come next here, not the end of an open one.
        state = self._tracker.get_state(includes_started_loops=False)
        return {
            **attributes,
            "_options": (options.to_dict(), flags),
            "_tracker": (self._tracker.shard, state),
        }

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        (options, flags), (shard, state) = attributes["_options"], attributes["_tracker"]
        self._initialize(self._table, resolve_options(options)._replace(**flags), shard)
        self._restore_state(self._options, state)

    # Samples by index, without random transforms. A shard has every `world_size`th sample.

    def __getitem__(self, indices: Any) -> Batch:
        """Return the batch that integers, a slice or a mask select, or one integer's sample.

        Raises:
            IndexError: An index is out of range.
            TypeError: The caller is torch's `DataLoader`, and would lose the augmentation.
        """
        if isinstance(indices, tuple):
            raise TypeError(f"a data set takes one index, got the tuple {indices!r}: use a list")
        if is_scalar := type(indices) is int or getattr(indices, "ndim", None) == 0:
            indices = [indices if type(indices) is int else indices.item()]
        compiled = self._get_deterministic_dataset()._tracker.compiled
        if (
            compiled is not self._tracker.compiled
            or self._plan.cumulative_weights
            or (is_scalar and compiled.python_steps)
        ) and is_called_from("torch.utils.data.", "fetch"):
            raise TypeError(
                "torch's DataLoader indexes samples, which omits this data set's random "
                "transforms, weights and Apply functions: iterate over batches(batch_size) instead"
            )
        with compiled.framework.use_stream():
            arrays = compiled.gather_rows(self._get_row_indices(compiled.plan, indices))
            batch = compiled.export_batch(
                [array[0, ...] for array in arrays] if is_scalar else arrays
            )
        return batch if is_scalar else compiled.run_python_steps(batch)

    def _get_deterministic_dataset(self) -> "DataSet":
        if "evaluation" not in self._cached_values:
            is_random = any(transform.is_random for transform in self._options.transforms)
            table = defer_decoding(self._table)
            self._cached_values["evaluation"] = (
                self._derive_evaluation_set(table) if is_random else None
            )
        evaluation: DataSet | None = self._cached_values["evaluation"]
        return self if evaluation is None else evaluation

    def _get_row_indices(self, plan: BatchPlan, indices: Any) -> Any:
        (rank, world_size), count = self._tracker.shard, self._tracker.compiled.sample_count
        indices = normalize_indices(indices, len(range(rank, count, world_size)))
        return plan.table.get_row_indices(
            indices * world_size + rank if world_size > 1 else indices
        )

    @property
    def images(self) -> Any:
        """Every image, as batches have them, in stored order. A NumPy array is read-only."""
        return self._compute_field(self._get_image_name("images"))

    @property
    def labels(self) -> Any:
        """Every label, as batches have them, in stored order, or None."""
        name = self._table.find_name(FieldKind.CLASS_LABEL)
        return name and self._compute_field(name)

    def _get_image_name(self, member_name: str) -> str:
        if (name := self._table.find_name(FieldKind.IMAGE)) is None:
            raise ValueError(
                f"{member_name} requires an image field, got {list(self._table.columns)}"
            )
        return name

    def _compute_field(self, name: str) -> Any:
        if name not in self._cached_values:
            options = self._get_deterministic_dataset()._options
            options = options._replace(fields=(name,), weights=None)
            plan = build_batch_plan(defer_decoding(self._table), options)
            compiled = CompiledPlan(plan, 0, options.framework)
            with options.framework.use_stream():
                arrays = compiled.gather_rows(self._get_row_indices(plan, slice(None)))
                [array] = compiled.export_batch(arrays)
            if not isinstance(array, np.ndarray):  # Only a read-only array is safe to share.
                return array
            array.flags.writeable = False
            self._cached_values[name] = array  # Loops often evaluate `data.images[i]`.
        return self._cached_values[name].view()

    @property
    def raw_images(self) -> NDArray[Any]:
        """The images as they are stored, on the host, read-only."""
        return self._read_field(self._get_image_name("raw_images"))

    @property
    def raw_labels(self) -> NDArray[Any] | None:
        """The labels as they are stored, on the host, read-only. Strings are class indices."""
        name = self._table.find_name(FieldKind.CLASS_LABEL)
        return self._read_field(name) if name else None

    @property
    def paths(self) -> tuple[str, ...] | None:
        """Each sample's file, in stored order, or None if the samples are not files."""
        if "path" not in {*self._table.columns, *self._table.optional_columns}:
            return None
        if "paths" not in self._cached_values:  # Loops often evaluate `data.paths[i]`.
            self._cached_values["paths"] = tuple(self._read_field("path"))
        paths: tuple[str, ...] = self._cached_values["paths"]
        return paths

    def _read_field(self, name: str) -> NDArray[Any]:
        rank, world_size = self._tracker.shard
        values = self._plan.table.read_samples(name, slice(rank, None, world_size))
        values.flags.writeable = False
        return values

    # These cover all samples, also on a shard.

    def stats(self) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """Return each channel's mean and standard deviation of the scaled, untransformed pixels.

        Raises:
            DataError: The channel axis is ambiguous, and no `input_layout` was given.
        """
        from datapipe.arrays.field_statistics import compute_field_statistics

        name = self._get_image_name("stats()")
        check_layout(field := self._table.columns[name].field, "stats()")
        mean, std = compute_field_statistics(self._table, name)
        return mean * get_pixel_scale(field.dtype), std * get_pixel_scale(field.dtype)

    def preview(self, count: int = 32, *, columns: int = 8) -> Any:
        """Return a Pillow image of samples as the model will receive them, with their classes.

        Args:
            count: The number of samples, at most 1,024.
            columns: The number of samples in a row.

        Raises:
            ValueError: The samples are not images.
        """
        from datapipe.preview import render_contact_sheet

        self._get_image_name("preview()")
        return render_contact_sheet(defer_decoding(self._table), self._options, count, columns)

    def save(
        self, path: str | os.PathLike[str], max_size: int | None = None, quality: int | None = None
    ) -> None:
        """Write the stored samples and the class names as a packed file, which `load` maps.

        Args:
            path: A new file, or an earlier packed file to replace.
            max_size: Larger images are shrunk until their longer side has this length.
            quality: From 1 to 100: images are stored as tiled JPEG, which is lossy.

        Raises:
            OSError: `path` is another kind of file, or cannot be written.
        """
        from datapipe.sources.packed_files import write_packed_split

        table, errors = self._get_labeled_table(), dict[str, DataError]()
        write_packed_split(path, table, max_size, quality)
        table.load_columns(errors)
        if errors:
            names = truncate_text(", ".join(map(repr, errors)), 400)
            message = f"save omitted the column(s) {names}: {next(iter(errors.values()))}"
            warnings.warn(message, stacklevel=2)

    # Metadata.

    @property
    def schema(self) -> Schema:
        """The `kind`, `dtype`, `shape` and `class_names` of each field as it is stored."""
        table = self._get_labeled_table()
        names = [name for name in table.optional_columns if name != "path"]
        table = table._replace(optional_columns={n: table.optional_columns[n] for n in names})
        return {name: column.field for name, column in table.load_columns().items()}

    def __len__(self) -> int:
        """Return the sample count of a shuffled epoch, which is the same on every rank."""
        return self._table.sample_count // self._tracker.shard.world_size

    @property
    def skipped(self) -> Mapping[str, str]:
        """The inputs that `load` omitted, and the files substituted since, with the reasons."""
        columns = filter(is_encoded, self._table.columns.values())
        return {**self._skipped, **{k: v for column in columns for k, v in column.skipped.items()}}

    @skipped.setter
    def skipped(self, causes: Mapping[str, str]) -> None:
        self._skipped = causes

    @property
    def image_sizes(self) -> NDArray[np.int64]:
        """The (height, width) of each stored image, as `(N, 2)`. Files' headers are read once."""
        if "image_sizes" not in self._cached_values:
            rank, world_size = self._tracker.shard
            name = self._get_image_name("image_sizes")
            sizes = read_image_sizes(self._table, name, slice(rank, None, world_size))
            sizes.flags.writeable = False
            self._cached_values["image_sizes"] = sizes
        return np.asarray(self._cached_values["image_sizes"]).view()

    @property
    def num_examples(self) -> int:
        """The same as `len()`."""
        return len(self)

    @property
    def epochs_completed(self) -> int:
        """The number of epochs whose last batch has been returned."""
        return self._tracker.epochs_completed

    @property
    def num_classes(self) -> int | None:
        """The number of classes, or None if the labels are not classes."""
        field = self._plan.label_field
        return field.class_count if field else self._options.num_classes

    @property
    def class_names(self) -> tuple[str, ...] | None:
        """The name of each class index, or None."""
        field = self._plan.label_field
        return field.class_names if field else self._options.class_names

    @property
    def seed(self) -> int:
        """The seed that was given or generated. Passing it again repeats every batch."""
        return self._options.seed

    @property
    def stopwatch(self) -> Stopwatch:
        """The timing of each epoch."""
        return self._tracker.stopwatch

    def _build_summary(self) -> dict[str, str]:
        schema = self._plan.output_schema
        if list(schema) in (["image"], ["image", "label"]):
            fields = f"{schema['image'].shape} {schema['image'].dtype}"
        else:
            texts = (f"{name}: {format_field(field)}" for name, field in schema.items())
            fields = "{" + truncate_text(", ".join(texts), 400) + "}"
        options = self._options
        shard = self._tracker.shard
        names = self.class_names or ()
        return {
            "samples": f"{len(self):,} x {fields}",
            "classes": f"{self.num_classes:,} classes" if self.num_classes else "",
            "transforms": ", ".join(type(transform).__name__ for transform in options.transforms),
            "shard": f"rank {shard.rank} of {shard.world_size}" if shard.world_size > 1 else "",
            "device": " ".join(filter(None, [options.framework.name, options.device.name])),
            "names": ", ".join([*names[:20], *["..."] * (len(names) > 20)]),
        }

    def __repr__(self) -> str:
        texts = [text for key, text in self._build_summary().items() if text and key != "names"]
        return f"<{type(self).__name__}: {', '.join(texts)}>"

    def _repr_html_(self) -> str:
        rows = [[key, text] for key, text in self._build_summary().items() if text]
        return format_table([type(self).__name__, ""], rows, True, 2)


class Splits(NamedTuple):
    """The splits of a data set. An absent split is None."""

    train: DataSet | None
    validation: DataSet | None
    test: DataSet | None

    def _repr_html_(self) -> str:
        summaries = {
            n: data._build_summary() for n, data in self._asdict().items() if data is not None
        }
        keys = ["samples", "classes", "transforms", "device"]
        keys = [key for key in keys if any(summary[key] for summary in summaries.values())]
        rows = [[name, *(summary[key] for key in keys)] for name, summary in summaries.items()]
        return format_table(["split", *keys], rows, True, 5)
