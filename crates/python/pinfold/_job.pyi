from typing import TypedDict
class Job(TypedDict, total=False):
    tasks: int
