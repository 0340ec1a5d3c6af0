"""Task graphs and their replays: the form that every planner's answer is lowered to."""

from shardwright.timeline.builder import TaskGraph
from shardwright.timeline.replay import MemoryLog, Timeline, replay
from shardwright.timeline.tasks import MemoryChanges, Tasks

__all__ = ["MemoryChanges", "MemoryLog", "TaskGraph", "Tasks", "Timeline", "replay"]
