"""Starts the threads that run the kernels, and pins them."""

import logging
import os
from typing import Any

import torch

from corelm.configs.machine import usable_cpus
from corelm.configs.threads import ThreadPlan
from corelm.ops.runtime import memory

logger = logging.getLogger(__name__)


class Team:
    """Each thread that calls kernels has an OpenMP team of its own."""

    def __init__(self, kernels: Any, plan: ThreadPlan) -> None:
        self.kernels, self.most = kernels, plan.size
        self.cpus, self._places = usable_cpus(), plan.places
        self._is_pinned = False
        self.resize(plan.size)
        memory.numa_nodes = plan.nodes if self._is_pinned else 1

    def resize(self, count: int) -> None:
        """For the calling thread. Only a whole team is pinned: a smaller one shares its cores."""
        self.kernels.drop_early_run()
        torch.set_num_threads(count)
        self.size, pins = count, count == len(self._places)
        if not (pins or self._is_pinned):
            return
        self.kernels.team_thread_ids(ids := torch.empty(count, dtype=torch.int32))
        try:
            for index, thread in enumerate(filter(None, ids.tolist())):
                os.sched_setaffinity(thread, self._places[index] if pins else self.cpus)
        except OSError as error:
            logger.warning("Threads are not pinned to cores: %s.", error.strerror)
            self._places, pins = [], False
        self._is_pinned = pins

    def release_caller(self) -> None:
        """Gives the calling thread all its CPUs back, for when it belongs to the user's program."""
        if self._is_pinned:
            os.sched_setaffinity(0, self.cpus)
