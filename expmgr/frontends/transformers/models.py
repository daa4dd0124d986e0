"""Finds a Trainer's models, the weights that a checkpoint need not hold, and the folder that an export gives."""

import copy
import tempfile
import warnings
import weakref
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import accumulate
from typing import Any
from unittest import mock

import torch
from transformers import PreTrainedModel, Trainer

from expmgr.config.secrets import Secrets
from expmgr.frontends.transformers.recording import Recording
from expmgr.state.randomness import capture_rng, restore_rng
from expmgr.state.rollback import checksums, copy_sample, sample_digests
from expmgr.state.training import Flattening, own_values
from expmgr.state.trees import Tree, address_of, first_unequal_path, tensors_in

MODEL = "model"
_LIBRARIES = ("transformers", "trl", "sentence_transformers")

_pretrained = weakref.WeakKeyDictionary[torch.nn.Module, torch.Tensor]()


def model_of(trainer: Trainer) -> Any:
    return getattr(trainer.model, "_orig_mod", trainer.model)


def models_of(trainer: Trainer) -> dict[str, torch.nn.Module]:
    """Return the model, and any other that the trainer holds, such as a reference model or a loss's own layers."""
    model = model_of(trainer)
    inside = set(model.modules())

    def apart(name: str, module: torch.nn.Module) -> Iterator[tuple[str, torch.nn.Module]]:
        if inside.isdisjoint(module.modules()):
            yield name, module
        elif module not in inside:
            for child_name, child in module.named_children():
                yield from apart(f"{name}.{child_name}", child)

    held = ((name, value) for name, value in vars(trainer).items() if isinstance(value, torch.nn.Module))
    return {MODEL: model} | {path: part for name, value in held for path, part in apart(name, value)}


def pretrained_sample(model: torch.nn.Module) -> torch.Tensor | None:
    """Return a few of the weights that the model was loaded with, as they were before this process trained it."""
    loaded = next((each for each in model.modules() if isinstance(each, PreTrainedModel) and each.name_or_path), None)
    first = next(loaded.parameters(), None) if loaded else None
    if first is not None and not (first.is_meta or hasattr(first, "to_local") or hasattr(first, "ds_tensor")):
        return _pretrained.setdefault(model, copy_sample(first).float().cpu())
    return _pretrained.get(model)


class BaseWeights:
    """Tracks the weights that a launch builds and no optimizer trains: an adapter's base, or a reference model.

    A checkpoint leaves them out while they stay as they were built, and holds a digest of a sample of each.
    """

    def __init__(self, models: Mapping[str, torch.nn.Module], trained: Collection[int]) -> None:
        has_adapters = any(getattr(each, "peft_config", None) for each in models[MODEL].modules())
        self._weights = {
            (owner, name): weights
            for owner, model in models.items()
            for name, weights in model.named_parameters(remove_duplicate=False)
            if id(weights) not in trained and (owner != MODEL or has_adapters)
            if not hasattr(weights, "_fsdp_flattened")  # FSDP1 loads only whole units
        }
        self._as_built = self._marks()
        self.left_out: dict[tuple[str, str], torch.Tensor] = {}

    def without_them(self, states: Mapping[str, Tree], exported: Collection[str]) -> dict[str, Tree]:
        """Return the states without the unchanged base weights.

        ``exported`` names those that are kept because an export needs them, such as resized embeddings.
        """
        marks = self._marks()
        unchanged = {key: each for key, each in self._weights.items() if marks[key] == self._as_built[key]}
        needed = {id(unchanged[MODEL, name]) for name in exported if (MODEL, name) in unchanged}
        self.left_out = {key: each for key, each in unchanged.items() if id(each) not in needed}
        kept = {owner: copy.copy(state) for owner, state in states.items()}
        for owner, state in states.items():
            for name in state:  # a quantized weight has its scales under its own name
                if any((owner, parent) in self.left_out for parent in accumulate(name.split("."), "{}.{}".format)):
                    del kept[owner][name]
        return kept

    def digests(self) -> dict[str, str]:
        return {".".join(key): self._as_built[key][0] for key in self.left_out}

    def differing(self, saved: Mapping[str, str]) -> list[str]:
        built = {".".join(key): digest for key, (digest, _) in self._as_built.items()}
        return [name for name, digest in saved.items() if built.get(name, digest) != digest]

    def _marks(self) -> dict[tuple[str, str], tuple[str, str]]:
        """Return two hashes for each weight: a digest of a sample, and a checksum of all values.

        Checkpoints store the digest. The checksum detects any change.
        """
        weights = list(map(own_values, self._weights.values()))
        return dict(zip(self._weights, zip(sample_digests(weights), checksums(weights), strict=True), strict=True))


def state_of(model: torch.nn.Module, flattening: Flattening, own: Tree | None = None) -> Tree:
    """Return a model's ``state_dict``, with any parameter that an override or a hook of the user's has dropped."""
    state = copy.copy(flattening.state_of(model) if own is None else own)
    held = {None, *map(address_of, tensors_in(state))}
    for name, weights in () if flattening.layout else model.named_parameters():
        if name not in state and address_of(weights) not in held:
            state[name] = weights.detach()
    return state


def load_state(model: torch.nn.Module, state: Tree, flattening: Flattening) -> tuple[list[str], list[str]]:
    """Load what ``state_of`` returned, and list the missing and the unexpected names.

    A ``state_dict`` may give names that ``load_state_dict`` does not take, as PEFT's adapter-only one does.
    """
    if flattening.layout:
        missing, unexpected = flattening.load(model, state, strict=False)
        return missing, unexpected
    parameters = dict(model.named_parameters(remove_duplicate=False))
    missing, unexpected = model.load_state_dict(state, strict=False) or (parameters, state)  # an override may not say
    own, missing = state_of(model, flattening), set(missing)
    not_loaded = {address_of(parameters[name]) for name in missing & parameters.keys()} - {None}
    missing |= {name for name, value in own.items() if torch.is_tensor(value) and address_of(value) in not_loaded}
    for name in unexpected:
        if torch.is_tensor(own.get(name)):
            if own[name].shape != state[name].shape:
                raise RuntimeError(f"{name} has the shape {list(state[name].shape)}, and not {list(own[name].shape)}.")
            own[name].detach().copy_(state[name])
    return [name for name in own if name in missing and name not in state], sorted(set(unexpected) - own.keys())


def export_layout(trainer: Trainer, flattening: Flattening, secrets: Secrets) -> Tree:
    """Run the library's code for ``trainer.save_model``, and describe the folder that it would have written.

    A subclass's ``_save`` may upload or count, and so is called only where the Trainer calls it.
    """
    model, library = model_of(trainer), (kind for kind in type(trainer).__mro__ if _package_of(kind) in _LIBRARIES)
    save = next(vars(kind)["_save"] for kind in library if "_save" in vars(kind))
    passed_over = overrides(trainer, "save_model", "_save", but_for=_LIBRARIES)
    with tempfile.TemporaryDirectory() as folder, _leaving_no_trace(trainer, secrets):
        try:
            own = flattening.state_of(model)
            weights = _with_whole_shapes(
                {name: v for name, v in state_of(model, flattening, own).items() if torch.is_tensor(v)}, model
            )
            recording = Recording(weights, folder)
            generators = capture_rng(trainer.args.device)
            with recording.running():
                save(trainer, folder, state_dict={name: weights.get(name, value) for name, value in own.items()})
            draws = first_unequal_path(generators, capture_rng(trainer.args.device)) is not None
            return recording.layout(model.parameters()) | {"key": MODEL, "passed_over": passed_over, "draws": draws}
        except Exception as error:  # a model that cannot be saved in this way can still be trained
            return {"problem": f"{type(error).__name__}: {error}", "sources": []}


def overrides(owner: object, *names: str, but_for: Collection[str] = ("transformers",)) -> list[str]:
    """List the overrides of these methods as ``Class.method``, skipping the classes of the packages in ``but_for``."""
    kinds = (kind for kind in type(owner).__mro__ if _package_of(kind) not in (*but_for, "expmgr"))
    return [f"{kind.__name__}.{name}" for kind in kinds for name in names if name in vars(kind)]


def _package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]


def _with_whole_shapes(weights: dict[str, torch.Tensor], model: Any) -> dict[str, torch.Tensor]:
    """Replace sharded weights by uninitialized tensors of the full shape, which take no memory until written."""
    shapes = {address_of(each.ds_tensor): each.ds_shape for each in model.parameters() if hasattr(each, "ds_tensor")}
    if not (shapes or any(hasattr(tensor, "to_local") for tensor in weights.values())):
        return weights
    keys = {name: address_of(tensor) or name for name, tensor in weights.items()}  # tied weights stay tied
    whole = {keys[name]: torch.empty(shapes.get(keys[name], v.shape), dtype=v.dtype) for name, v in weights.items()}
    return {name: whole[key] for name, key in keys.items()}


@contextmanager
def _leaving_no_trace(trainer: Trainer, secrets: Secrets) -> Iterator[None]:
    """Keep the block quiet, hide the arguments' secrets from it, and undo what a save changes in the model."""
    modules, args = list(model_of(trainer).modules()), trainer.args
    configs = [vars(each).get("config") for each in modules]
    configs += [config for each in modules for config in vars(each).get("peft_config", {}).values()]
    modes, generators = [each.training for each in modules], capture_rng(args.device)
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.enter_context(mock.patch("transformers.utils.logging._tqdm_active", False))
        for config in {id(each): each for each in configs if hasattr(each, "to_dict")}.values():
            stack.enter_context(mock.patch.dict(vars(config)))
        texts = {name: value for name, value in vars(args).items() if value and type(value) in (str, dict)}
        for name, masked in secrets.mask_config(texts, {}).items():
            if masked != texts[name]:
                stack.enter_context(mock.patch.dict(vars(args), {name: masked}))
        yield
    restore_rng(generators, args.device)
    for module, mode in zip(modules, modes, strict=True):
        module.training = mode
