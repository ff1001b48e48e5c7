"""From a name to a tokenizer. Its own files decide the ids, and no class rebuilds what they hold."""

import fnmatch
from pathlib import Path

import tokenizers

from primus_hybrid import log
from primus_hybrid.bucket import Location
from primus_hybrid.data.memo import cache_folder, digest
from primus_hybrid.data.paths import is_repo_id
from primus_hybrid.data.storage import content_of, is_file, place_of
from primus_hybrid.data.tokenizer import classes, pieces, ranks
from primus_hybrid.data.tokenizer.core import BYTES, ByteTokenizer, Settings, Tokenizer
from primus_hybrid.data.tokenizer.settings import GENERIC_CLASSES, apply_settings, kept, read_generation, read_settings
from primus_hybrid.errors import UserError
from primus_hybrid.run import RunFolder

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "*.tiktoken", "*.model")
_FOR_A_CLASS = ("vocab.json", "vocab.txt", "tekken.json", "tokenization*.py")
_DOWNLOADED = (
    *(*_VOCABULARIES, *_FOR_A_CLASS, "merges.txt", "tokenizer_config.json", "special_tokens_map.json"),
    *("added_tokens.json", "*.jinja", "chat_template.json", "config.json", "generation_config.json"),
)


def holds_a_tokenizer(folder: Path) -> bool:
    return any(any(folder.glob(pattern)) for pattern in (*_VOCABULARIES, *_FOR_A_CLASS))


def _fetched(location: Location, patterns: list[str]) -> Path:
    """A copy in the cache."""
    names_a_file = is_file(location)
    folder = location.parent if names_a_file else location
    objects = content_of(folder).objects if names_a_file else folder.list()
    names = {name for pattern in patterns for name in fnmatch.filter(objects, pattern)}
    wanted = {name: objects[name] for name in sorted({*names, location.name} if names_a_file else names)}
    if not wanted:
        raise UserError(f"There is no tokenizer at {location}.")
    copy = cache_folder(None) / "tokenizers" / digest([str(folder), wanted])
    try:
        for name, stat in wanted.items():
            if not (copy / name).exists():
                (folder / name).download(copy / name, stat)
    except OSError as error:
        raise UserError(f"Cannot copy {location} to {copy}: {error.strerror}. Set XDG_CACHE_HOME.") from error
    return copy / location.name if names_a_file else copy


def locate(name: str, *, offline: bool = False, with_code: bool = False) -> Path:
    """The tokenizer's folder or file on this machine."""
    path, patterns = place_of(name), [*_DOWNLOADED, "*.py"] if with_code else list(_DOWNLOADED)
    if isinstance(path, Location):
        return _fetched(path, patterns)
    if path.exists():
        return path
    if not is_repo_id(name):
        raise UserError(f"The tokenizer folder {name} does not exist.")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    try:
        with disable_progress_bars():
            return Path(snapshot_download(name, allow_patterns=patterns, local_files_only=offline))
    except (OSError, ValueError) as error:
        raise UserError(
            f"Cannot load the tokenizer {name}: {str(error).strip().splitlines()[0]}\n"
            "Give `bytes`, a folder with tokenizer.json, or a Hugging Face name. "
            "For a gated name, accept its licence on huggingface.co and run `hf auth login`."
        ) from error


def _own_class(settings: Settings) -> str | None:
    names = settings.get("auto_map") or []
    return next(filter(None, names.get("AutoTokenizer", []) if isinstance(names, dict) else names), None)


def _from_json(file: Path) -> tokenizers.Tokenizer:
    try:
        return tokenizers.Tokenizer.from_str(file.read_text("utf-8-sig"))
    except Exception as error:  # The tokenizers library raises plain Exception.
        raise UserError(f"The tokenizer {file} is damaged: {error}. Copy or download it again.") from error


def _pipeline(
    name: str, folder: Path, file: Path | None, settings: Settings, trusted: bool
) -> tuple[tokenizers.Tokenizer, Settings]:
    """The pipeline, and the settings that hold where the files state none."""
    own_class, stated_class = _own_class(settings), settings.get("tokenizer_class")
    if not (own_class and trusted):
        if file and file.suffix == ".json":
            if own_class:
                log.note(f"The ids are those of tokenizer.json. {own_class} runs only with trust_remote_code.")
            return _from_json(file), {}
        if file and ranks.holds_ranks(file) and own_class in (None, ranks.KIMI_CLASS):
            return ranks.read_ranks(file, settings, bool(own_class)), {}
        if own_class:
            raise UserError(
                f"The tokenizer {name} needs its own code, {own_class}. If you trust that code, give "
                "trust_remote_code=true, or --trust-remote-code to prepare and convert."
            )
        if file and stated_class in (None, *GENERIC_CLASSES, *pieces.PLAIN_CLASSES):
            return pieces.pipeline_of_pieces(file.read_bytes(), settings, str(file))
    loaded = classes.through_transformers(folder, name, bool(own_class))
    settings.pop("add_bos_token", None)
    return classes.pipeline_of_class(loaded, name), classes.special_tokens(loaded)


def _vocabulary_file(folder: Path) -> Path | None:
    files = next(filter(None, (sorted(folder.glob(pattern)) for pattern in _VOCABULARIES)), [])
    if len(files) > 1:
        raise UserError(f"{folder} holds both {files[0].name} and {files[1].name}. Name the tokenizer's file.")
    return next(iter(files), None)


def load_tokenizer(name: str, *, trust_remote_code: bool = False, offline: bool = False) -> Tokenizer:
    """Loads `bytes`, a folder, a vocabulary's file, or a tokenizer from the Hugging Face Hub."""
    if name == BYTES:
        return ByteTokenizer()
    path = locate(name, offline=offline, with_code=trust_remote_code)
    folder, file = (path.parent, path) if path.is_file() else (path, _vocabulary_file(path))
    stated, generation = read_settings(folder), read_generation(folder)
    backend, implied = _pipeline(name, folder, file, stated, trust_remote_code)
    settings = implied | {key: value for key, value in stated.items() if value is not None}
    names_a_class = "tokenizer_class" in settings or (folder / "config.json").exists()
    if "eos_token" not in settings and names_a_class and not _own_class(settings):
        settings = classes.special_tokens(classes.through_transformers(folder, name)) | settings
    if "eos_token" not in settings:
        raise UserError(f"Tokenizer {name} has no token to end documents with. Set eos_token in tokenizer_config.json.")
    apply_settings(backend, settings, name)
    tokenizer = Tokenizer(name, backend, kept(settings)["eos_token"], kept(settings), generation)
    if tokenizer.vocab_size == 257 and tokenizer.definition == ByteTokenizer().definition:
        return ByteTokenizer().with_settings(tokenizer.settings, generation)
    return tokenizer


def run_tokenizer(run: RunFolder) -> Tokenizer:
    if not run.tokenizer_folder.is_dir():
        raise UserError(
            f"{run} has no tokenizer, so it cannot read text: it was trained on synthetic tokens, or imported "
            "without --tokenizer."
        )
    return load_tokenizer(str(run.tokenizer_folder))
