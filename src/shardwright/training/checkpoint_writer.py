"""The save protocol: all ranks write and report, and rank 0 publishes once it has every report.

A foreground save passes the reports over the process group. A background save passes them through
files, so that it completes even if the process group is destroyed.
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

from torch import Tensor
from torch.distributed.checkpoint.storage import WriteResult

from shardwright.comm.control import ControlGroup
from shardwright.errors import ShardingError
from shardwright.training import background, checkpoint_folder
from shardwright.training.checkpoint_shards import ShardWriter
from shardwright.training.file_channel import FileChannel
from shardwright.utils.files import sync_directory, write_atomically


class _RankReport(NamedTuple):
    """What one rank has written and synced."""

    rank: int
    results: list[WriteResult]
    checksums: dict[str, int]  # by file name


class CheckpointWriter:
    """One save of `tensors` and of this rank's `files` (contents by name) below `root`.

    All ranks construct it, and then call `save` or `save_in_background`.
    """

    def __init__(
        self, root: Path, tensors: dict[str, Tensor], files: dict[str, bytes], control: ControlGroup
    ) -> None:
        self._control, self._files = control, files
        self._rank, self._rank_count = control.index, control.size
        # The working directory may change during a background save.
        self._directory = checkpoint_folder.choose_save_directory(root.absolute(), control)
        self._shards = ShardWriter(self._directory)
        self._shards.plan(tensors, control)

    def save(self) -> None:
        """Writes and publishes the checkpoint, or raises on all ranks."""
        control = self._control
        with checkpoint_folder.create_save(self._directory, control):
            reports = control.gather(control.raise_on_all(self._write_rank_files))
            control.raise_on_all(lambda: self._publish(reports) if self._rank == 0 else None)

    def save_in_background(self) -> Future[None]:
        """Runs every collective and device copy now, and leaves the file writes to a thread."""
        control = self._control
        control.raise_on_all(self._shards.copy_to_host)
        channel_directory = checkpoint_folder.get_channel_directory(self._directory)
        channel = FileChannel(channel_directory, self._rank, self._rank_count)

        def open_channel() -> None:
            with self._convert_errors():
                channel.open()

        with ExitStack() as cleanup:
            cleanup.enter_context(checkpoint_folder.create_save(self._directory, control))
            # Rank 0 holds the directory lock until all ranks have read the outcome, so another
            # job cannot replace this save before that.
            cleanup.callback(channel.close)
            if self._rank_count > 1:
                control.raise_on_all(open_channel)
                control.raise_on_all(channel.connect)
            finish = self._finish_as_worker if self._rank else self._finish_as_coordinator
            return background.start_save(partial(finish, channel), cleanup.pop_all())

    def _finish_as_worker(self, channel: FileChannel) -> None:
        try:
            report = self._write_rank_files()
        except ShardingError as error:
            with suppress(OSError):  # rank 0 also detects a disconnect without a message
                channel.send(str(error))
                channel.receive()
            raise
        with self._convert_errors():
            channel.send(report)
            messages = channel.receive()
        if error_message := messages.get(0):
            raise ShardingError(error_message)
        if not messages and not checkpoint_folder.is_published(self._directory):
            raise ShardingError(self._describe_disconnect(0))

    def _finish_as_coordinator(self, channel: FileChannel) -> None:
        outcome = None
        try:
            self._publish(self._write_and_collect_reports(channel))
        except BaseException as error:
            outcome = str(error) or repr(error)
            checkpoint_folder.remove_unless_published(self._directory)
            raise
        finally:
            if channel.peers:
                with suppress(OSError):  # without a message, the other ranks read `latest.json`
                    channel.send(outcome)

    def _write_and_collect_reports(self, channel: FileChannel) -> list[_RankReport]:
        try:
            reports = [self._write_rank_files()]
        finally:  # a failed save can be removed only after all ranks have stopped writing
            with self._convert_errors():
                messages = channel.receive()
        for peer in channel.peers:
            if peer not in messages:
                raise ShardingError(self._describe_disconnect(peer))
            if isinstance(messages[peer], str):
                raise ShardingError(f"On rank {peer}: {messages[peer]}")
            reports.append(messages[peer])
        return reports

    def _write_rank_files(self) -> _RankReport:
        with self._convert_errors():
            results = self._shards.write_shards()
            for name, content in self._files.items():
                write_atomically(self._directory / name, content)
            names = {*self._files, *(result.storage_data.relative_path for result in results)}
            checksums = checkpoint_folder.compute_checksums(self._directory, sorted(names))
        return _RankReport(self._rank, results, checksums)

    def _publish(self, reports: Sequence[_RankReport]) -> None:
        if (ranks := [report.rank for report in reports]) != list(range(self._rank_count)):
            raise ShardingError(
                f"The checkpoint in {self._directory} is incomplete: expected reports from "
                f"{self._rank_count} ranks, got reports from ranks {ranks}."
            )
        with self._convert_errors():
            self._shards.write_metadata([report.results for report in reports])
            sync_directory(self._directory)
            checksums = checkpoint_folder.compute_checksums(
                self._directory, [checkpoint_folder.METADATA]
            )
            for report in reports:
                checksums |= report.checksums
            checkpoint_folder.publish_save(self._directory, checksums)

    def _describe_disconnect(self, rank: int) -> str:
        return (
            f"Cannot save the checkpoint in {self._directory.parent}: rank {rank} ended, stopped "
            "responding or could not write to that directory before the save was complete."
        )

    @contextmanager
    def _convert_errors(self) -> Iterator[None]:
        try:
            yield
        except ShardingError:
            raise
        except Exception as error:
            # `torch.save` replaces the OSError of a failed write with a RuntimeError.
            is_masked = isinstance(error, RuntimeError) and isinstance(error.__context__, OSError)
            cause = error.__context__ if is_masked else error
            raise ShardingError(
                f"Cannot save the checkpoint in {self._directory.parent}: {cause!r}"
            ) from error
