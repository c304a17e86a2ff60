from typing import final

from kestrel.core.program import Program

@final
class Turn:
    def __new__(cls, program: Program) -> Turn: ...
