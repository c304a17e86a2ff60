from typing_extensions import CapsuleType

table: CapsuleType
