"""An inspecting command and a proc use these words in the JSON that they exchange."""

import enum


class Question(str, enum.Enum):
    """A question's "ask" is one of these. Its other fields are the arguments."""

    STATUS = "status"
    STACKS = "stacks"
    DEBUG = "debug"
    #: The command with this `pid` follows the job, so the controller gives it time before closing.
    FOLLOW = "follow"


class DebugOrder(str, enum.Enum):
    """The "order" of a `Question.DEBUG` is one of these. Each answer lists the paused threads."""

    #: It displaces the debugger that was connected before.
    CONNECT = "connect"
    LIST = "list"
    #: It takes what one session has written.
    READ = "read"
    #: It gives one session a line of input.
    TYPE = "type"
    #: It continues every session, without its breakpoints.
    RESUME = "resume"
