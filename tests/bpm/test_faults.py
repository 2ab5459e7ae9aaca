import numpy as np

from dacli.bpm.faults import ChannelFindings, Fault, Finding, Repair


def test_reasons_are_formatted_from_the_fault_kind():
    findings = [
        None,
        Finding(Fault.SWAPPED, 2, "a", Repair("M7", "X")),
        Finding(Fault.POLARITY, 2, "b", Repair("M2", "X", sign=-1)),
        Finding(Fault.SPURIOUS_LINE, 2, "c", frequency=0.43212),
    ]
    channels = ChannelFindings(findings, np.array([0.5, 2, 2, 2]))
    assert channels.faults == [None, Fault.SWAPPED, Fault.POLARITY, Fault.SPURIOUS_LINE]
    assert channels.reasons == ["", "swapped with M7", "reversed polarity", "own line at 0.4321"]
    assert channels.details == ["", "a", "b", "c"]
    assert channels.faulty.tolist() == [False, True, True, True]
