"""Finds a Trainer's models, the weights that a checkpoint need not hold, and the files that an export needs."""

import copy
import tempfile
import weakref
import zlib
from collections.abc import Collection, Iterator, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel, Trainer

from expmgr.state.rollback import copy_sample, sample_digests
from expmgr.state.trees import Tree

MODEL = "model"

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
    if first is not None and not (first.is_meta or hasattr(first, "to_local")):
        return _pretrained.setdefault(model, copy_sample(first).float().cpu())
    return _pretrained.get(model)


class BaseWeights:
    """Tracks the weights that a launch builds and no optimizer trains: an adapter's base, or a reference model.

    A checkpoint leaves them out while they stay as they were built, and holds a digest of a sample of each.
    """

    def __init__(self, models: Mapping[str, torch.nn.Module], trained: Collection[int]) -> None:
        adapters = {name for names in _weight_files(models[MODEL]).values() for name in names.values()}
        self._weights = {
            (owner, name): weights
            for owner, model in models.items()
            for name, weights in model.named_parameters(remove_duplicate=False)
            if id(weights) not in trained and not (owner == MODEL and name in adapters)
        }
        self._as_built = self._marks()
        self.left_out: dict[tuple[str, str], torch.Tensor] = {}

    def without_them(self, states: Mapping[str, Tree]) -> dict[str, Tree]:
        marks = self._marks()
        self.left_out = {key: each for key, each in self._weights.items() if marks[key] == self._as_built[key]}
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

    def _marks(self) -> dict[tuple[str, str], tuple[str, int]]:
        """Return each one's digest and version. A change through ``.data`` shows only in the first."""
        pairs = zip(self._weights.items(), sample_digests(list(self._weights.values())), strict=True)
        return {key: (digest, weights._version) for (key, weights), digest in pairs}


def export_layout(trainer: Trainer) -> Tree:
    """Describe the folder that ``trainer.save_model`` would write: its small files, and its weights' names."""
    model = model_of(trainer)
    configs = {_folder_of(name): config for name, config in getattr(model, "peft_config", {}).items()}
    with tempfile.TemporaryDirectory() as folder:
        for place, config in configs.items():
            config = copy.copy(config)
            config.inference_mode = True
            config.save_pretrained(str(Path(folder, place)))
        if isinstance(model, PreTrainedModel) and not configs:
            config = copy.deepcopy(model.config)
            classes = (kind.__name__ for kind in type(model).__mro__ if not kind.__name__.startswith("FSDP"))
            config.architectures, config.dtype = [next(classes)], model.dtype
            config.save_pretrained(folder)
            if model.can_generate() and model.generation_config:  # its own save_pretrained may refuse odd settings
                model.generation_config.to_json_file(Path(folder, "generation_config.json"))
        if save_tokenizer := getattr(trainer.processing_class, "save_pretrained", None):
            save_tokenizer(folder)
        paths = (path for path in sorted(Path(folder).rglob("*")) if path.is_file())
        files = {str(path.relative_to(folder)): zlib.compress(path.read_bytes(), 1) for path in paths}
    stored = {name: torch.frombuffer(bytearray(content), dtype=torch.uint8) for name, content in files.items()}
    return {"key": MODEL, "files": stored, "weights": _weight_files(model)}


def _weight_files(model: Any) -> dict[str, dict[str, str]]:
    """Return, for each file of weights in the model's folder, the model's name for each of the file's."""
    state = {name: value for name, value in model.state_dict().items() if torch.is_tensor(value)}
    if not getattr(model, "peft_config", None):
        return {"model.safetensors": {name: name for name in state}}
    from peft import PeftModel, get_peft_model_state_dict

    names, files = {id(value): name for name, value in state.items()}, {}
    prefix = "" if isinstance(model, PeftModel) else "base_model.model."
    # "auto" would ask the hub for the base model's config.
    targets = {
        target for config in model.peft_config.values() for target in getattr(config, "target_modules", ()) or ()
    }
    embeddings = not targets.isdisjoint({"embed_tokens", "lm_head"})
    for adapter in model.peft_config:
        own = get_peft_model_state_dict(model, dict(state), adapter, save_embedding_layers=embeddings)
        if not all(id(value) in names for value in own.values()):  # computed, as a prompt's embeddings are
            return {"model.safetensors": {name: name for name in state}}
        file = f"{_folder_of(adapter)}adapter_model.safetensors"
        files[file] = {prefix + name: names[id(value)] for name, value in own.items()}
    return files


def _folder_of(adapter: str) -> str:
    return "" if adapter == "default" else f"{adapter}/"
