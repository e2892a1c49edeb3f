import pytest

from appliance.observe.telemetry_tuning import TelemetrySettings
from tests.support.slo_rig import FAILED

tracing = pytest.importorskip("appliance.observe.telemetry.tracing", reason="needs the otel extra")
wire = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2")

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def spans_at(receiver):
    batches = [wire.ExportTraceServiceRequest.FromString(body) for _, body in receiver.taken]
    return [span for batch in batches for span in batch.resource_spans[0].scope_spans[0].spans]


def started(rig, receiver, **settings):
    rig.serve()
    tracer = tracing.Tracer(TelemetrySettings(traces_url=receiver.url, **settings))
    tracer.send(rig.store)
    return tracer


def test_a_request_is_a_span_under_its_clients_with_four_phases(rig, receiver):
    tracer = started(rig, receiver)
    request_id = rig.serve(traceparent=f"00-{TRACE}-{PARENT}-01", finish_reason="stop")
    tracer.send(rig.store)
    whole, *phases = spans_at(receiver)
    assert (whole.name, whole.trace_id.hex()) == ("chat sim-chat", TRACE)
    assert whole.parent_span_id.hex() == PARENT
    assert {phase.parent_span_id for phase in phases} == {whole.span_id}
    assert {p.name: (p.end_time_unix_nano - p.start_time_unix_nano) // 1000 for p in phases} == {
        "admission": 500,
        "queue": 1000,
        "prefill": 98_500,
        "decode": 2_000_000,
    }
    attributes = {each.key: each.value for each in whole.attributes}
    assert attributes["gen_ai.response.id"].string_value == request_id
    assert attributes["gen_ai.usage.output_tokens"].int_value == 101


def test_the_clients_choice_to_sample_wins_over_the_share(rig, receiver):
    tracer = started(rig, receiver, traced_share=0)
    rig.serve(), rig.serve(traceparent=f"00-{TRACE}-{PARENT}-00")
    rig.serve(traceparent=f"00-{TRACE}-{PARENT}-01", **FAILED)
    tracer.send(rig.store)
    whole, *phases = spans_at(receiver)
    assert whole.status.code == whole.status.STATUS_CODE_ERROR
    assert [phase.name for phase in phases] == ["admission", "queue", "prefill"]


def test_spans_that_were_refused_are_sent_again_and_then_no_more(rig, receiver):
    tracer = started(rig, receiver)
    rig.serve(), rig.serve(tenant_id=0)
    for receiver.status in (400, 200, 200):
        tracer.send(rig.store)
    assert (len(receiver.refused), len(spans_at(receiver))) == (1, 5)
