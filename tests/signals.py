"""A signal handler that interrupts chosen calls, and checks what reaches their caller."""

import contextlib
import itertools
import os
import sys
import traceback
from unittest import mock

import rl_transport

_LIBRARY = os.path.dirname(rl_transport.__file__) + os.sep


class Interrupted(Exception):
    """The call ended with the very exception that the signal handler raised."""


def any_in_library(frames):
    """`frames` yields pairs of a frame and a line, as the traceback module's walkers do."""
    return any(frame.f_code.co_filename.startswith(_LIBRARY) for frame, _ in frames)


def own_work():
    """Stands for the user's code in the body of a `with` block, which may be interrupted too."""
    for _ in range(3000):
        pass


@contextlib.contextmanager
def at_each_point(action):
    """Runs it wherever Python looks for signals in the library, apart from the ends of loops.

    That is at a function's start, and on the return from a built-in.
    """

    def profile(frame, event, _):
        if event == "call" and frame.f_lasti >= 0 and sys.version_info < (3, 11):
            return  # unlike a signal's, our error would skip a resumed generator's handlers
        if event in ("call", "c_return") and frame.f_code.co_filename.startswith(_LIBRARY):
            action()

    sys.setprofile(profile)
    try:
        yield
    finally:
        sys.setprofile(None)


def interrupted_at(point, function):
    """Calls it with a Ctrl-C at the nth such point. False if the call has ended first."""
    points, interrupt = itertools.count(), KeyboardInterrupt()
    report = sys.unraisablehook

    def strike():
        if next(points) == point:
            raise interrupt

    def report_others(unraisable):
        """Python discards an interrupt that strikes a finalizer, and the call goes on."""
        if unraisable.exc_value is not interrupt:
            report(unraisable)

    with (
        mock.patch("sys.unraisablehook", report_others),
        contextlib.suppress(KeyboardInterrupt),
        at_each_point(strike),
    ):
        function()
    interrupt.__traceback__ = None  # it would keep the call's generators open
    return next(points) > point


class Interrupter:
    """Its handler raises only during `call`, and there only in the library or in `own_work`.

    The caller's records of what it has tried are therefore never cut short, and a result that the
    library has returned is never lost on its way to a variable.
    """

    def __init__(self, errors=(KeyboardInterrupt,)):
        self.signals = 0
        self.raised = 0
        self.in_library = 0
        self.in_finalizers = 0
        self._errors = errors
        self._is_armed = False
        self._error = None

    def handle(self, number, frame):
        self.signals += 1
        here = sys._getframe(1)
        if self._is_armed and (
            here.f_code is own_work.__code__ or any_in_library(traceback.walk_stack(here))
        ):
            self._is_armed = False
            self.raised += 1
            self._error = self._errors[self.raised % len(self._errors)]("from the signal handler")
            raise self._error

    def handle_unraisable(self, unraisable):
        """Python itself discards an exception in a finalizer, and no library can pass it on."""
        if self._error is not None and unraisable.exc_value is self._error:
            self._error = None
            self.in_finalizers += 1
        else:
            sys.__unraisablehook__(unraisable)

    def call(self, function, /, *arguments, **keywords):
        """Returns the function's result, or raises `Interrupted`."""
        self._error, self._is_armed = None, True
        try:
            result = function(*arguments, **keywords)
        except BaseException as error:
            self._is_armed = False
            if self._error is None:
                raise
            if error is not self._error:
                raise AssertionError(f"the caller got {error!r} for {self._origin()}") from error
            self.in_library += any_in_library(traceback.walk_tb(error.__traceback__))
        else:
            self._is_armed = False
            assert self._error is None, f"{function} swallowed {self._origin()}"
            return result
        # The traceback keeps the call's batches and handles alive, so it is let go first.
        self._error = None
        raise Interrupted

    def _origin(self):
        return "this interrupt:\n" + "".join(traceback.format_exception(self._error))
