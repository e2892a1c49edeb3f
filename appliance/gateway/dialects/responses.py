from appliance.gateway.parts import Part
from appliance.gateway.worker import Worker


def part(worker: Worker) -> Part:
    return Part()
