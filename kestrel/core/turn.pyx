"""The turns in which long work holds the weights."""

cimport cython
from cpython.exc cimport PyErr_CheckSignals

from kestrel.core.program cimport Cut, Program, execute, length_of, narrow
from kestrel.kernels.system cimport clock_seconds, enter_float_mode, leave_float_mode

cdef double PAUSE_SECONDS = 0.025  # Ctrl-C is felt well within 0.1 s, and waiting for the GIL stays a small cost
cdef double CLOCK_WORK = 5e6  # multiply-adds between looks at the clock, about 50 microseconds


@cython.final
cdef class Turn:
    """Sole use of the weights. It pauses now and then, with the lock let go, for signal handlers and `tick`."""

    def __cinit__(self, Program program not None):
        self.lock = program.weights.lock

    cdef void begin(self) noexcept nogil:
        self.lock.begin_write()
        self.holding = True
        self.caller_mode = enter_float_mode()

    cdef void end(self) noexcept nogil:
        if self.holding:
            self.holding = False
            self.put_back()
            leave_float_mode(self.caller_mode)
            self.lock.end_write()

    cdef void put_back(self) noexcept nogil:
        if self.nudged != NULL:
            self.nudged[0], self.nudged = self.kept, NULL

    cdef int pause(self) except -1 nogil:
        cdef float *nudged = self.nudged
        cdef float trial = 0 if nudged == NULL else nudged[0]
        self.end()
        self.attend()
        self.pause_at = clock_seconds() + PAUSE_SECONDS
        self.begin()
        if nudged != NULL:
            self.nudged, self.kept = nudged, nudged[0]
            nudged[0] = trial
        return 0

    cdef int attend(self) except -1 with gil:
        PyErr_CheckSignals()
        if self.tick is not None:
            self.tick()
        return 0

    cdef int spend(self, double work) except -1 nogil:
        """Call only outside an update. After an error the turn has ended."""
        self.work += work
        if self.work > CLOCK_WORK:
            self.work = 0
            if clock_seconds() > self.pause_at:
                self.pause()
        return 0

    cdef int walk(self, const Instruction *ins, const Instruction *end, const Machine *machine) except -1 nogil:
        """Run instructions that change no weight."""
        while ins != end:
            if ins.bands[0].length:
                self.walk_bands(ins, machine)
            else:
                execute(ins, ins + 1, machine)
                self.spend(ins.work)
            ins += 1
        return 0

    cdef int walk_bands(self, const Instruction *ins, const Machine *machine) except -1 nogil:
        cdef Instruction band
        cdef Cut cut = ins.bands[0]
        cdef Py_ssize_t first, whole = length_of(ins, cut.axis, machine)
        for first from 0 <= first < whole by cut.length:
            band = ins[0]
            band.bands[0], band.bands[1].length = ins.bands[1], 0
            narrow(&band, cut.axis, first, min(first + cut.length, whole), machine)
            self.walk(&band, &band + 1, machine)
        return 0
