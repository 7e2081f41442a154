"""A build hook that puts the course into the wheel, without the runs that its recipes leave beside it."""

from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class PackCourse(BuildHookInterface):
    def initialize(self, version, build_data):
        course = Path(self.root, "notebooks")
        for pattern in ("*.ipynb", "*.py", "recipes/*.ipynb"):
            for file in course.glob(pattern):
                build_data["force_include"][str(file)] = (
                    f"lorakit/_files/notebooks/{file.relative_to(course)}"
                )
