"""Plants bugs in a gateway that has this folder on PYTHONPATH. A request sets each off."""

import sys

if "appliance.gateway" in sys.orig_argv:
    import logging

    from appliance.gateway import access, reply
    from appliance.protocol import fields, requests

    def before(owner, name, bug):
        sound = getattr(owner, name)

        def buggy(*arguments, **named):
            bug(*arguments, **named)
            return sound(*arguments, **named)

        setattr(owner, name, buggy)

    def in_authenticate(_, headers):
        if b"x-explode" in headers:
            raise RuntimeError(headers)

    def in_parser(_, body, __):
        if b"explode-parser" in body:
            raise RuntimeError(body)
        if b"log-the-prompt" in body:
            logging.getLogger("appliance.gateway").debug("got %s", body)

    def in_rebuilding(request, **named):
        if "explode-relay" in str(request.passed):
            raise RuntimeError(request.passed, named)

    def in_refusing(refused, fault, **_):
        if b"x-explode-last" in refused.sent_headers:
            raise RuntimeError(refused.sent_headers)

    before(reply.Reply, "fail", in_refusing)
    before(access, "authenticate", in_authenticate)
    before(fields.FieldReader, "read", in_parser)
    before(requests.Request, "for_engine", in_rebuilding)
