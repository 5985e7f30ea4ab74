"""A program that compiles the grammar on its standard input, and is killed if that takes too long.

Its arguments are the seconds of CPU time and the bytes of stack. It imports nothing of moiety's, so that it
starts quickly. A grammar that is merely wrong passes: the real compilation reports that.
"""

import resource
import sys
import threading

from llguidance import LLMatcher


def main() -> None:
    seconds, stack_bytes = map(int, sys.argv[1:])
    resource.setrlimit(resource.RLIMIT_CPU, (seconds, seconds))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    threading.stack_size(stack_bytes)
    threading.Thread(target=LLMatcher.validate_grammar, args=(sys.stdin.buffer.read().decode(),)).start()


if __name__ == "__main__":
    main()
