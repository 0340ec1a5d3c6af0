"""Pictures of a plan, and the page that holds them."""

from shardwright.report.page import write_report
from shardwright.report.pictures import Picture, plot, save_picture

__all__ = ["Picture", "plot", "save_picture", "write_report"]
