"""Real processes, joined by gloo over loopback. They are kept, since importing is slow."""

import faulthandler
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from pathlib import Path
from unittest import mock

import cloudpickle


def serve(connection, stacks_file):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    import torch
    import torch.distributed as dist

    torch.set_num_threads(1)
    stacks = stacks_file.open("w")  # It stays open until the process is killed.
    faulthandler.register(signal.SIGUSR1, stacks)
    while True:
        function, rank, ranks, store = cloudpickle.loads(connection.recv_bytes())
        try:
            dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=ranks)
            torch.manual_seed(0)
            reply = function(rank), None
        except BaseException:
            reply = None, traceback.format_exc()
        connection.send_bytes(cloudpickle.dumps(reply))
        connection.recv_bytes()  # until every rank is done, so that none sees another leave
        dist.destroy_process_group()


class Ranks:
    def __init__(self):
        self.workers = []
        self._folder = tempfile.TemporaryDirectory()

    def _stacks_file(self, rank):
        return Path(self._folder.name) / str(rank)

    def _where(self, rank):
        """Returns the stacks of a rank that has not answered."""
        os.kill(self.workers[rank][0].pid, signal.SIGUSR1)
        time.sleep(1)
        return f"it hangs, on rank {rank}:\n{self._stacks_file(rank).read_text()}"

    def __call__(self, count, function, is_last_use=False):
        """Calls function(rank) on each rank. One that dies gives None."""
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["microscale.verbs", "transformers.modeling_utils"])
        while len(self.workers) < count:
            ours, theirs = context.Pipe()
            arguments = theirs, self._stacks_file(len(self.workers))
            self.workers.append((context.Process(target=serve, args=arguments, daemon=True), ours))
            self.workers[-1][0].start()
            theirs.close()
        used, replies = [connection for _, connection in self.workers[:count]], []
        # The ranks destroy their FileStore after this returns, and it hangs if its folder is gone.
        store = f"{tempfile.mkdtemp(dir=self._folder.name)}/store"
        for rank, connection in enumerate(used):
            connection.send_bytes(cloudpickle.dumps((function, rank, count, store)))
        for rank, connection in enumerate(used):
            try:
                has_answered = connection.poll(120)
                replies.append(
                    cloudpickle.loads(connection.recv_bytes())
                    if has_answered
                    else (None, self._where(rank))
                )
            except EOFError:
                replies.append((None, None if is_last_use else "it died"))
        failures = [failure for _, failure in replies if failure]
        if failures or is_last_use:
            self.close()
        else:
            for connection in used:
                connection.send_bytes(b"")
        assert not failures, "\n".join(failures)
        return [result for result, _ in replies]

    def close(self):
        for process, _ in self.workers:
            process.kill()
        self.workers = []


def with_bytes_read(load):
    """Returns load(), and the number of bytes that it read from checkpoints."""
    from microscale.checkpoints.raw_files import OpenFile

    with mock.patch.object(OpenFile, "read", autospec=True, side_effect=OpenFile.read) as read:
        return load(), sum(call.args[2] for call in read.call_args_list)
