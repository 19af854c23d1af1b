"""Defines what a format provides. It imports its reader and writer when they are used, so start-up stays short."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, TypeVar

from ckpttool.containers.seal import Manifest
from ckpttool.containers.text import read_name
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError, UsageError
from ckpttool.core.findings import Code
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role
from ckpttool.storage.files import File, Folder

if TYPE_CHECKING:
    from ckpttool.formats.plan import Outcome, Plan, Request
    from ckpttool.mapping.architecture import Model
    from ckpttool.training.counters import Counters
    from ckpttool.training.revision import Revision

T = TypeVar("T")


@dataclass(frozen=True)
class Pointer:
    """A text file in a run folder that names the step to resume from."""

    name: str
    folder_name: Callable[[str], str] = str
    """Turns the file's stripped text into the name of the step's folder. May raise `ValueError`."""
    claims: Callable[[Folder], bool] = lambda run: True
    """Says whether the file in this run folder is this format's, where another format has one of the same name."""
    any_format: bool = False
    """The trainer that writes it has several back ends, so the step may hold components of any format."""

    def target(self, file: File) -> str | None:
        """Returns the path that the file names below its run, or None if it names nothing."""
        try:
            text = read_name(file)
            return os.path.normpath(self.folder_name(text)) if text and "\0" not in text else None
        except (DamagedError, ValueError):
            return None


@dataclass(frozen=True)
class DigestList:
    """A file in a step's folder in which the framework itself lists the digests of the others."""

    name: str
    read: Callable[[File, Mapping[str, int]], Manifest]
    """It is also given the present size of each file in the folder."""


@dataclass(frozen=True)
class Place:
    """Says where a checkpoint was found."""

    folder: Folder
    """The step's folder, or the folder that holds a single-file checkpoint."""
    run: Folder | None = None
    """The folder above, if that is what the user named. A reshard then writes a run folder too."""
    pointer: File | None = None
    wrapped: bool = False
    """`run` belongs to this one save, as a Trainer's `checkpoint-N` does, so its files are part of it."""
    file: File | None = None
    """A single-file checkpoint."""

    @property
    def home(self) -> Folder:
        """Returns the folder that holds all of this save and no other."""
        return self.run if self.wrapped and self.run else self.folder


@dataclass(frozen=True)
class ReadOptions:
    resolve: bool = True
    """Sample values to choose among candidates. If not, take the likeliest and say that it is assumed."""
    param_order: Sequence[str] | None = None
    """Names in the optimizer's order, for state that is stored by position."""
    salvage: bool = False
    """Go on without the tensors of files that cannot be read, where the rest does not depend on them."""
    optimizer: bool = True
    """If not, the optimizer's own files are left unread, and may be lost."""


@dataclass(frozen=True)
class Origin:
    """Says where the source of a conversion lies, and which formats can interpret it."""

    place: Place
    format: Format
    names: Format
    """The format whose names the tensors have. An export keeps those of the format that it came from."""
    counts: Format
    """The format that can interpret the step, the schedule and the data position."""


class Format:
    """One framework's way to store a checkpoint. A new format needs `recognises`, `read` and `from_neutral`."""

    name: str
    title: str
    dialects: tuple[str, ...] = ()
    """Further names that `--to` takes. Each names tensors in its own way, so it counts as another format."""
    spellings: tuple[str, ...] = ()
    """Other words for `name`, in lower case and without punctuation."""

    # Finding a save.

    pointers: tuple[Pointer, ...] = ()
    own_files = re.compile(r"(?!)")
    """The names of its ranks' or shards' files. One that the reader does not claim is left from an earlier save."""
    twin_rank = re.compile(r"(?!)")
    """Finds the rank in a path, where all ranks' files have one structure. Salvage borrows that for a lost one."""
    markers: tuple[str, ...] = ()
    """The files that its framework writes last, and looks for. Without any, it fails on a missing rank file."""
    digest_list: DigestList | None = None
    is_export = False
    """Its files hold tensors for use elsewhere, so discovery ranks them below a save that a job resumes from."""
    is_model_folder = False

    def recognises(self, folder: Folder) -> bool:
        """Says by names alone whether this is a step's folder. A crashed save counts, so that it is called damaged."""
        return False

    def wraps(self, folder: Folder) -> bool:
        """Says whether a folder above a step's belongs to that one save."""
        return False

    def is_copy(self, step: Folder) -> bool:
        """Says whether a step's folder is a converted copy of another, and so no save of its run."""
        return False

    # Pointing a job at a save.

    implied_degrees: tuple[str, ...] = ("tp", "pp", "ep", "vpp")
    """One of these that a checkpoint does not record was not used."""

    @property
    def pointer_files(self) -> tuple[str, ...]:
        return tuple(pointer.name for pointer in self.pointers)

    def pointer_targets(self, run: Folder) -> dict[str, str | None]:
        """Returns what each of its pointer files in `run` names."""
        return {p.name: p.target(run.files[p.name]) for p in self.pointers if p.name in run.files and p.claims(run)}

    def can_point_at(self, name: str) -> bool:
        """Says whether its pointer file can spell the name of this folder."""
        return False

    def pointer_contents(self, run: Folder, step: Folder) -> dict[str, bytes | None]:
        """Returns the files that make a job resume from `step`, in the order of writing. None removes a file."""
        return {}

    def pointed_name(self, name: str, step: int) -> str | None:
        """Returns a name for this save that a pointer can spell. None means that a job is given the save itself."""
        return None

    def loads_as_saved(self, checkpoint: Checkpoint) -> bool:
        """Says whether the job that saved a checkpoint loads it again with no further setting."""
        return True

    def saved_degree(self, checkpoint: Checkpoint, degree: str) -> int | None:
        """Returns a degree such as "tp" of the job that saved, or None if the checkpoint does not tell."""
        recorded: int | None = getattr(checkpoint.topology, degree)
        return 1 if recorded is None and degree in self.implied_degrees else recorded

    def loads_at(self, checkpoint: Checkpoint, request: Request, planned: Mapping[Part, Outcome]) -> bool:
        """Says whether a job loads the checkpoint at another topology by itself. `planned` is from a dry run."""
        return False

    # Reading.

    has_own_settings = False
    """It describes its model in its own words, and its reader holds the tensors against those."""

    def read(self, place: Place, options: ReadOptions) -> Checkpoint:
        """Indexes a save as lazy arrays, and reports the format's own faults as findings."""
        raise UsageError(f"{self.title} can be written, and has no reader of its own")

    def model_of(self, source: Checkpoint, request: Request) -> Model:
        """Returns the model under neutral names, or under its own if nothing says what model it is.

        It may use only `source.tensors`, `state.parameters` and `state.model_config`, since an export keeps no more.
        """
        from ckpttool.formats.common.own_names import stored_model

        return stored_model(source, request)

    def counters_of(self, source: Checkpoint) -> Counters:
        """Says how far the run has come."""
        from ckpttool.training.counters import Counters

        return Counters(step=source.state.step, consumed_samples=source.state.consumed_samples)

    def state_dict_of(self, source: Checkpoint, origin: Origin, request: Request) -> Model:
        """Returns the tensors as an FSDP2 job holds them: under transformers' names, with masters as weights."""
        from ckpttool.formats.common.neutral import without_masters
        from ckpttool.formats.common.own_names import under_target_names
        from ckpttool.formats.common.translation import neutral_model

        return under_target_names(without_masters(neutral_model(origin.names, source, request)), request)

    def variant_of(self, checkpoint: Checkpoint) -> str:
        """Returns what `--to` calls a checkpoint of this format."""
        return checkpoint.dialect if checkpoint.dialect in self.dialects else self.name

    def comparable(self, checkpoint: Checkpoint, other: Checkpoint) -> Checkpoint:
        """Returns a checkpoint of this format in the form of `other`, where the format has several."""
        return checkpoint

    def is_quantised(self, checkpoint: Checkpoint) -> bool:
        """Says whether the weights mean something only together with scales that lie beside them."""
        return False

    def scales_moments(self, checkpoint: Checkpoint) -> bool:
        """Says whether the job keeps moments as scaled 8- or 16-bit codes, whatever type they were saved in."""
        return False

    def describes_model(self, file_name: str) -> bool:
        """Says whether a file is a config, a tokenizer or the like, which holds however the weights are stored."""
        return False

    def adapter_in(self, checkpoint: Checkpoint) -> Collection[str]:
        """Returns the names of the weights, if they are an adapter that is stored without its model."""
        return ()

    # Editing. The tensors and the state are edited already, and these bring `native` in line.

    def reshards_edits(self, checkpoint: Checkpoint, request: Request) -> bool:
        """Says whether `reshard` can write these edits. If not, they go by way of the neutral form."""
        return False

    def revised(self, checkpoint: Checkpoint, revision: Revision) -> Checkpoint:
        return checkpoint

    def with_vocabulary(self, checkpoint: Checkpoint, tokens: int) -> Checkpoint:
        return checkpoint

    # Writing. A plan takes every value from `source.tensors`, never from `source.native`: they carry the checks.

    is_read_only = False
    recovers: frozenset[Code] = frozenset()
    """Failures of a source that do not matter to this target."""
    needs_family: tuple[str, ...] = ()
    """Which of `name` and `dialects` have a fixed set of tensor names."""

    def require_written(self) -> None:
        if self.is_read_only:
            raise UsageError(f"{self.title} can be read, and not written; convert it to another format")

    def settle(self, request: Request) -> Request:
        """Adds to a request what naming this format as the target implies."""
        if request.quantise_like:
            raise UsageError(f"--quantise-like does not apply to {self.title}; add it to a conversion --to hf")
        return request

    def room_for(self, further: Sequence[T]) -> Sequence[T]:
        """Returns those of a save's further models that a conversion can store beside the main one."""
        return ()

    def keeps_codes(self, library: str, request: Request, is_reshard: bool) -> bool:
        """Says whether its job can run torchao's or bitsandbytes' optimizers. Its writer then uses `request.coder`."""
        return False

    def keeps_layout(self, source: Checkpoint, request: Request) -> bool:
        """Says whether a conversion to this format is a reshard, which carries the source's own layout over."""
        return source.format == self.name and request.to == self.variant_of(source)

    def reshard(self, source: Checkpoint, place: Place, request: Request) -> Plan | None:
        """Lays a checkpoint of this format out at another topology. None means that its files are only copied."""
        self.require_written()
        return self.lay_out(source, Origin(place, self, self, self), request)

    def without_optimizer(self, place: Place) -> OutputFile | None:
        """Lays out a save of one file as it is, but for its optimizers. None if only a conversion can drop them."""
        return None

    def after_reshard(self, source: Checkpoint, plan: Plan) -> Plan:
        """Adds what this format knows about a resharded save, whichever format holds its tensors."""
        return plan

    def lay_out(self, source: Checkpoint, origin: Origin, request: Request) -> Plan:
        """Lays out a checkpoint of any format, by way of the neutral form."""
        from ckpttool.formats.common.translation import neutral_model, translated, with_untranslated
        from ckpttool.training.optimizers.factors import spread

        self.admit(source, origin, request)
        model = neutral_model(origin.names, spread(source), request)
        plan = translated(source, model, origin.counts, self.title, request, self.from_neutral)
        return plan if request.leaves_out else with_untranslated(plan, source)

    def admit(self, source: Checkpoint, origin: Origin, request: Request) -> None:
        """Refuses a source whose meaning would be lost in the neutral form."""
        from ckpttool.formats.common.translation import require_understood
        from ckpttool.mapping.lora import has_lora

        if request.to in self.needs_family and (origin.format.adapter_in(source) or has_lora(source.role(Role.MODEL))):
            raise UsageError(
                "the checkpoint holds an adapter: use --to peft for the adapter alone, "
                "or add --merge-lora --base PATH for the whole model"
            )
        origin.format.require_unquantised(source)
        require_understood(source, request, same_format=False)

    def require_unquantised(self, source: Checkpoint) -> None:
        if self.is_quantised(source):
            raise UsageError("the weights are FP8 or MXFP4 with scales; add --dtype bfloat16 to dequantise them")

    def from_neutral(self, model: Model, counters: Counters, request: Request) -> Plan:
        """Lays out the folder that the framework is pointed at to resume, or to start from weights alone."""
        raise UsageError(f"{self.title} can be read, and not written")


class Export(Format):
    """Holds tensors for use elsewhere. No job resumes from it, so leaving state out needs no `--allow-loss`."""

    is_export = True

    def is_quantised(self, checkpoint: Checkpoint) -> bool:
        from ckpttool.formats.common.fp8 import scales_of
        from ckpttool.formats.common.mxfp4 import packed_in

        weights = checkpoint.role(Role.MODEL)
        return any(scales_of(weights).values()) or bool(packed_in(weights))

    def settle(self, request: Request) -> Request:
        return replace(super().settle(request), leaves_out=frozenset(Part))

    def keeps_layout(self, source: Checkpoint, request: Request) -> bool:
        return False

    def keeps_codes(self, library: str, request: Request, is_reshard: bool) -> bool:
        return is_reshard  # the optimizer's file is copied

    def reshard(self, source: Checkpoint, place: Place, request: Request) -> None:
        return None


class ModelFolder(Export):
    """An export that a library loads: weights, their config and a tokenizer, and never training state."""

    is_model_folder = True

    def settle(self, request: Request) -> Request:
        return replace(super().settle(request), weights_only=True)


class FileFormat(Export, ABC):
    """An export that is one file."""

    suffixes: tuple[str, ...] = ()

    @abstractmethod
    def recognises_file(self, file: File) -> bool:
        """Tells by the file's content."""

    @abstractmethod
    def is_ours(self, file: File) -> bool:
        """Says whether ckpttool wrote the file, which is then whole in itself wherever it lies."""

    def room_for(self, further: Sequence[T]) -> Sequence[T]:
        return further
