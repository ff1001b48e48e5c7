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
from primus_hybrid.run.checkpoints import (
    DamagedCheckpoint,
    Manifest,
    Retention,
    is_complete,
    is_timed,
    prune,
    set_aside,
)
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


def _undoable(remote: RemoteRun, run: RunFolder) -> list[str]:
    """A resume undoes the changes of config that came after its checkpoint, and removes their files."""
    first = str(run.earlier_config_file(max(remote.saved_steps, default=0)).relative_to(run.path))
    return [key for key in remote.run_files if key.startswith("earlier_configs/") and key >= first]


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
        self._sent_parts: set[tuple[int, Stamp, str]] = set()
        """Of a checkpoint whose upload has begun, by its step and its manifest's stamp."""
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

    def attach(self, run: RunFolder, is_late: bool = False) -> RemoteRun:
        """Takes the lease, if the bucket is free and holds nothing but this run.

        It `is_late` if the job has begun in an outage, and so can no longer go on from what the bucket holds.
        """
        secret = run.remote_id_file.read_text() if run.remote_id_file.exists() else uuid.uuid4().hex
        # With the inode, so that a copy of the folder is another folder.
        folder = hashlib.sha256(f"{secret} {run.path.stat().st_ino}".encode()).hexdigest()[:32]
        last_folder = self.lease.await_free(folder)
        if is_late and last_folder not in (None, folder):
            raise UserError(f"Another job has used {self.place} since this folder did. Run the same command again.")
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
        if steps:
            # One side has only gone on from where the other ends.
            is_related = self._has(remote, run, min(steps[-1], remote.saved_steps[-1]))
        else:
            is_related = all(key.startswith("job-") for key in _run_files(run))  # A queued job's config is no run yet.
        if not is_related:
            raise UserError(
                f"{self.place} holds a run at step {remote.saved_steps[-1]} that is not the one in {run}. Give an "
                "empty run_dir to go on from the bucket, or another remote_run_dir to go on from the folder."
            )

    def restore(self, remote: RemoteRun, run: RunFolder) -> None:
        """Downloads what the folder has lost, and the newest whole checkpoint if the bucket is ahead."""
        for step in run.saved_steps()[-1:]:
            if step in remote.saved_steps and not is_complete(run.step_folder(step)):
                log.warn(f"The checkpoint of step {step} is incomplete. It is now {set_aside(run, step).name}.")
        self._restore_checkpoint(remote, run)
        if remote.saved_steps:
            lost = set(remote.run_files) - set(_run_files(run)) - set(_undoable(remote, run))
            remote.download_files(lost, run.path)

    def _restore_checkpoint(self, remote: RemoteRun, run: RunFolder) -> None:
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

    def holds(self, remote: RemoteRun, run: RunFolder, step: int) -> bool:
        """Whether the bucket has that checkpoint of the folder's, or a later one."""
        return self._has(remote, run, step) or max(remote.saved_steps, default=-1) > step

    def _upload(self, remote: RemoteRun, run: RunFolder, step: int, on_progress: Callable[[], None]) -> None:
        """After a failure it goes on with the files that have not arrived."""
        folder = run.step_folder(step)
        manifest, stamp = Manifest.read(folder), _stamp(folder / MANIFEST)
        arrived = [name for name in remote.files_of.get(step, ()) if (step, stamp, name) in self._sent_parts]
        if not arrived:
            manifest.verify(folder)
            self._delete(remote, step)
            self._sent_parts.clear()

        def upload(name: str) -> None:
            self.lease.renew()
            (self.place / step_key(step, name)).upload(folder / name)
            self._sent_parts.add((step, stamp, name))
            on_progress()

        names = [*manifest.files, *([TIMED] if is_timed(run, step) else [])]
        with ThreadPoolExecutor(FILES_AT_ONCE) as pool:
            list(pool.map(upload, [name for name in names if name not in arrived]))
        self.send_run_files(remote, run)
        upload(MANIFEST)
        self._sent_parts.clear()

    def send_run_files(self, remote: RemoteRun, run: RunFolder) -> None:
        if max(run.saved_steps(), default=-1) < max(remote.saved_steps, default=0):
            return  # The folder's metrics end before the bucket's newest checkpoint.
        self.lease.renew()
        for key in _run_files(run):
            stamp = _stamp(run.path / key)
            if self._sent.get(key) != stamp:
                (self.place / key).write((run.path / key).read_bytes())
                self._sent[key] = stamp
        for key in _undoable(remote, run):
            if not (run.path / key).exists():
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
