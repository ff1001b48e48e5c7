"""`remote_run_dir`: bringing a run's folder and its copy in a bucket into line, in either direction."""

import hashlib
import shutil
import uuid
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from primus_hybrid import log
from primus_hybrid.bucket import Location
from primus_hybrid.errors import UserError
from primus_hybrid.run.checkpoints import DamagedCheckpoint, Manifest, Retention, is_timed, prune
from primus_hybrid.run.files import UNFINISHED, flush, write_atomically
from primus_hybrid.run.folder import CONFIG_BEGINS, RunFolder
from primus_hybrid.run.lease import Lease
from primus_hybrid.run.remote import FILES_AT_ONCE, MANIFEST, RUN_FILE, TIMED, RemoteRun, step_key

Stamp = tuple[int, int]


def _stamp(path: Path) -> Stamp:
    stat = path.stat()
    return stat.st_size, stat.st_mtime_ns


def _run_files(run: RunFolder) -> list[str]:
    paths = [*run.path.glob("*"), *(path for path in run.path.glob("*/*") if path.parent.name != "checkpoints")]
    return [key for key in (str(path.relative_to(run.path)) for path in paths) if RUN_FILE.fullmatch(key)]


def manifest_stamps(run: RunFolder) -> dict[int, Stamp]:
    """Changes whenever there is something new to upload."""
    manifests = {step: run.step_folder(step) / MANIFEST for step in run.saved_steps()}
    return {step: _stamp(path) for step, path in manifests.items() if path.exists()}


class Mirror:
    """Each method may raise what a bucket does, and can then be called again."""

    def __init__(self, place: Location, lease: Lease, retention: Retention) -> None:
        self.place, self.lease, self.retention = place, lease, retention
        self._digests: dict[tuple[int, str], bytes] = {}
        """Of the bucket's manifests, by step and ETag."""
        self._folder = ""
        """The id of the folder that this job had last. One that takes its place may hold remains of it."""
        self._sent: dict[str, Stamp] = {}
        self._damaged: set[tuple[int, Stamp]] = set()

    def _has(self, remote: RemoteRun, run: RunFolder, step: int) -> bool:
        """Whether the bucket holds the very checkpoint that the folder does."""
        key, own = step_key(step, MANIFEST), run.step_folder(step) / MANIFEST
        if key not in remote.objects or not own.exists():
            return False
        version = step, remote.objects[key].e_tag
        if version not in self._digests:
            self._digests[version] = hashlib.sha256((self.place / key).read()[0]).digest()
        return self._digests[version] == hashlib.sha256(own.read_bytes()).digest()

    def attach(self, run: RunFolder) -> RemoteRun:
        """Takes the lease, if the bucket is free and holds nothing but this run."""
        secret = run.remote_id_file.read_text() if run.remote_id_file.exists() else uuid.uuid4().hex
        # With the path, so that a copy of the folder is another folder.
        folder = hashlib.sha256(f"{secret} {run.path.resolve()!r}".encode()).hexdigest()[:32]
        last_folder = self.lease.await_free(folder)
        remote = RemoteRun(self.place)
        if last_folder is None:
            self._refuse_foreign_objects(remote)
        if last_folder not in (folder, self._folder) and remote.saved_steps:
            self._refuse_another_history(remote, run)
        self.lease.take(folder)
        self._folder = folder
        write_atomically(run.remote_id_file, secret)
        self._sent.clear()
        return remote

    def _refuse_foreign_objects(self, remote: RemoteRun) -> None:
        """A run that the user copied there has no lease yet."""
        is_a_run = "config.yaml" in remote.objects and (self.place / "config.yaml").read()[0].startswith(CONFIG_BEGINS)
        taken = [*remote.run_files, *(step_key(step, names[0]) for step, names in remote.files_of.items())]
        if taken and not (is_a_run and remote.saved_steps):
            raise UserError(f"{self.place} holds a {taken[0]} that the run would replace. Give another remote_run_dir.")

    def _refuse_another_history(self, remote: RemoteRun, run: RunFolder) -> None:
        steps = run.saved_steps()
        # One side has only gone on from where the other ends.
        is_related = self._has(remote, run, min(steps[-1], remote.saved_steps[-1])) if steps else not _run_files(run)
        if not is_related:
            raise UserError(
                f"{self.place} holds a run at step {remote.saved_steps[-1]} that is not the one in {run}. Give an "
                "empty run_dir to go on from the bucket, or another remote_run_dir to go on from the folder."
            )

    def restore(self, remote: RemoteRun, run: RunFolder) -> None:
        """Downloads the newest whole checkpoint and the run's files, if the bucket is ahead of the folder."""
        newest = max(run.saved_steps(), default=-1)
        damaged: list[tuple[int, str]] = []
        for step in reversed([step for step in remote.saved_steps if step > newest]):
            draft = run.step_folder(step, UNFINISHED)
            shutil.rmtree(draft, ignore_errors=True)
            remote.download({step_key(step, name): draft / name for name in remote.files_of[step]})
            try:
                Manifest.read(draft).verify(draft)
            except DamagedCheckpoint as error:
                damaged.append((step, str(error).partition(" is damaged: ")[2]))
                shutil.rmtree(draft)
                continue
            remote.download_files(remote.run_files, run.path)
            flush(draft)
            draft.rename(run.step_folder(step))
            write_atomically(run.last_save_file, f"{step}\n")
            log.note(f"Restored step {step} from {self.place}.")
            break
        if damaged and not run.saved_steps():
            step, cause = damaged[0]
            raise UserError(
                f"{self.place}@{step} is damaged: {cause} No earlier one is whole. Restore it from a backup."
            )
        for step, cause in damaged:
            # It would count as the newest, and the whole ones before it would be pruned.
            log.warn(f"{self.place}@{step} is damaged: {cause} The run does that step again, and replaces it.")
            (self.place / step_key(step, MANIFEST)).delete()

    def advance(self, run: RunFolder, on_progress: Callable[[], None]) -> bool:
        """Uploads the newest checkpoint that the bucket should have and lacks, and prunes. False if there was none."""
        remote, stamps = RemoteRun(self.place), manifest_stamps(run)
        steps = sorted({*stamps, *remote.saved_steps})
        stale = self.retention.stale(steps, lambda step: is_timed(run, step) or remote.is_timed(step))
        wanted = (step for step in reversed(stamps) if step not in stale and (step, stamps[step]) not in self._damaged)
        step = next((step for step in wanted if not self._has(remote, run, step)), None)
        if step is not None:
            try:
                self._upload(remote, run, step, on_progress)
            except DamagedCheckpoint as error:
                self._damaged.add((step, stamps[step]))
                log.warn(f"{error} It is not uploaded.")
                return True
            remote = RemoteRun(self.place)
        self._prune(remote, run)
        return step is not None

    def has_newest(self, run: RunFolder) -> bool:
        stamps = manifest_stamps(run)
        return not stamps or max(stamps.items()) not in self._damaged

    def _upload(self, remote: RemoteRun, run: RunFolder, step: int, on_progress: Callable[[], None]) -> None:
        folder = run.step_folder(step)
        manifest = Manifest.read(folder)
        manifest.verify(folder)
        self._delete(remote, step)

        def upload(name: str) -> None:
            self.lease.renew()
            (self.place / step_key(step, name)).upload(folder / name)
            on_progress()

        with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
            list(pool.map(upload, [*manifest.files, *([TIMED] if is_timed(run, step) else [])]))
        self.send_run_files(remote, run)
        upload(MANIFEST)

    def send_run_files(self, remote: RemoteRun, run: RunFolder) -> None:
        newest = max(remote.saved_steps, default=0)
        if max(run.saved_steps(), default=-1) < newest:
            return  # The folder's metrics end before the bucket's newest checkpoint.
        self.lease.renew()
        for key in _run_files(run):
            stamp = _stamp(run.path / key)
            if self._sent.get(key) != stamp:
                (self.place / key).write((run.path / key).read_bytes())
                self._sent[key] = stamp
        # A resume undoes the changes of config that came after its checkpoint.
        undoable = str(run.earlier_config_file(newest).relative_to(run.path))
        for key in remote.run_files:
            if key.startswith("earlier_configs/") and key >= undoable and not (run.path / key).exists():
                (self.place / key).delete()

    def _delete(self, remote: RemoteRun, step: int) -> None:
        """The manifest goes first, so that no moment shows it without its files."""
        names = sorted(remote.files_of.get(step, ()), key=lambda name: name != MANIFEST)
        if names:
            self.lease.renew()
        for name in names:
            (self.place / step_key(step, name)).delete()

    def _prune(self, remote: RemoteRun, run: RunFolder) -> None:
        cut_short = set(remote.files_of) - set(remote.saved_steps)
        for step in sorted({*cut_short, *self.retention.stale(remote.saved_steps, remote.is_timed)}):
            self._delete(remote, step)
        newest = max(remote.saved_steps, default=0)
        prune(run, [step for step in self.retention.stale_in(run) if step < newest])
