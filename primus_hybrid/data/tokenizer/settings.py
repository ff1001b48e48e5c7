"""What the files beside a tokenizer's vocabulary say, and what of that changes its pipeline."""

import json
from pathlib import Path
from typing import Any

import tokenizers

from primus_hybrid import log
from primus_hybrid.data.tokenizer.core import GENERIC_CLASS, SPLIT_IN_PLAIN_TEXT, Settings, added_around, set_start
from primus_hybrid.errors import UserError

GENERIC_CLASSES = (GENERIC_CLASS, "TokenizersBackend")
_TOKEN_LISTS = ("additional_special_tokens", "extra_special_tokens")
_FLAGS = ("lstrip", "rstrip", "single_word", "normalized", "special")
_NOT_KEPT = (
    *("added_tokens_decoder", "add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "pat_str"),
    *("auto_map", "backend", "is_local", "local_files_only", "name_or_path", "sp_model_kwargs", "processor_class"),
)
"""These are part of the pipeline once it is loaded, or tell how the files were stored."""


def read_json(path: Path) -> Settings:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig"))) if path.exists() else {}
    except (ValueError, TypeError) as error:
        raise UserError(f"{path} is damaged: it is not a JSON object ({error}). Copy or download it again.") from error


def read_settings(folder: Path) -> Settings:
    """tokenizer_config.json, with what older and newer versions of transformers put into files of their own."""
    settings = read_json(folder / "tokenizer_config.json")
    if settings.get("added_tokens_decoder") is None:
        added = read_json(folder / "added_tokens.json")
        settings["added_tokens_decoder"] = {index: {"content": token} for token, index in added.items()}
        settings |= read_json(folder / "special_tokens_map.json")
    for role in ("bos_token", "eos_token", "pad_token", "unk_token"):
        token = _text(settings.get(role))
        if not isinstance(token, str | None) or (role, token) == ("eos_token", ""):
            raise UserError(f"The tokenizer in {folder} has {role} {token!r}, which must be a token's text. Mend it.")
        if not token:
            settings.pop(role, None)
    if not settings.get("chat_template"):
        settings["chat_template"] = read_json(folder / "chat_template.json").get("chat_template")
    paths = {"default": folder / "chat_template.jinja"}
    paths |= {path.stem: path for path in sorted(folder.glob("additional_chat_templates/*.jinja"))}
    if templates := {name: path.read_text("utf-8-sig") for name, path in paths.items() if path.exists()}:
        listed = [{"name": name, "template": template} for name, template in templates.items()]
        settings["chat_template"] = templates["default"] if list(templates) == ["default"] else listed
    return settings


def read_generation(folder: Path) -> Settings:
    """generation_config.json, or else the stop tokens of config.json."""
    settings = read_json(folder / "generation_config.json")
    settings.setdefault("eos_token_id", read_json(folder / "config.json").get("eos_token_id"))
    unused = ("_from_model_config", "transformers_version", "decoder_start_token_id")
    return {name: value for name, value in settings.items() if name not in unused and value is not None}


def _text(token: Any) -> Any:
    return token["content"] if isinstance(token, dict) and "content" in token else token


def kept(settings: Settings) -> Settings:
    """What a saved tokenizer_config.json carries on."""
    return {
        name: [_text(token) for token in value] if name in _TOKEN_LISTS and isinstance(value, list) else _text(value)
        for name, value in settings.items()
        if name not in _NOT_KEPT and not name.endswith("_file") and value is not None
    }


def _add_tokens(backend: tokenizers.Tokenizer, settings: Settings, name: str) -> None:
    known = {token.content for token in backend.get_added_tokens_decoder().values()}
    for index, entry in sorted((int(index), entry) for index, entry in settings["added_tokens_decoder"].items()):
        if entry["content"] not in known:
            flags = {flag: entry[flag] for flag in _FLAGS if flag in entry}
            backend.add_tokens([tokenizers.AddedToken(entry["content"], **flags)])
        found = backend.token_to_id(entry["content"])
        if found != index:
            raise UserError(
                f"The files of the tokenizer {name} disagree: {entry['content']} is id {index} in "
                f"tokenizer_config.json and {found} in the vocabulary. Copy both from one model."
            )
    plain, known = kept(settings), {token.content for token in backend.get_added_tokens_decoder().values()}
    named = [value for key, value in plain.items() if key.endswith("_token") and isinstance(value, str)]
    for tokens in (plain.get(key, []) for key in _TOKEN_LISTS):
        named += map(_text, tokens.values()) if isinstance(tokens, dict) else tokens
    # transformers adds these too, so that an export would otherwise have other ids than its training.
    backend.add_special_tokens([token for token in dict.fromkeys(named) if token and token not in known])


def apply_settings(backend: tokenizers.Tokenizer, settings: Settings, name: str) -> None:
    """Makes the pipeline alone give the ids that all files together ask for."""
    _add_tokens(backend, settings, name)
    backend.no_truncation()
    backend.no_padding()
    backend.encode_special_tokens = bool(settings.get("split_special_tokens") or settings.get(SPLIT_IN_PLAIN_TEXT))
    start, bos = added_around(backend)[0], kept(settings).get("bos_token")
    wanted = settings.get("add_bos_token")
    if wanted in (True, False) and wanted != bool(start) and bos:
        set_start(backend, [backend.get_vocab()[bos]] if wanted else [])
        log.note(f"Documents {'begin' if wanted else 'do not begin'} with {bos}, as add_bos_token in {name} says.")
    step, space = backend.pre_tokenizer, settings.get("add_prefix_space")
    if (
        isinstance(step, tokenizers.pre_tokenizers.ByteLevel)
        and space in (True, False)
        and space != step.add_prefix_space
    ):
        if settings.get("tokenizer_class") in GENERIC_CLASSES:
            log.note(f"add_prefix_space in {name} is left out: tokenizer.json decides, as it does in transformers.")
        else:
            step.add_prefix_space = space
