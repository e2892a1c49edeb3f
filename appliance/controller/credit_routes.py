"""Credit and arrears."""

from litestar import get, post
from litestar.params import FromPath, JSONBody

from appliance.billing import credit, credit_entries
from appliance.billing.credit import Adjustment, Refund, TopUp, WriteOff, WrittenOff
from appliance.billing.credit_entries import Arrear, CreditEntry, Receipt
from appliance.controller.access import BILLING, PAYMENTS, READ, BeforeId, Caller, PageSize


@get("/tenants/{name:str}/credits", opt=READ)
async def list_entries(
    call: Caller, name: FromPath[str], limit: PageSize = 100, before: BeforeId = 0
) -> list[CreditEntry]:
    return await call.read(
        lambda store: credit_entries.list_entries(store, name, limit, before or None)
    )


@get("/tenants/{name:str}/arrears", opt=READ)
async def list_arrears(call: Caller, name: FromPath[str]) -> list[Arrear]:
    return await call.read(lambda store: credit_entries.owed_arrears(store, name))


@post("/tenants/{name:str}/top-ups", opt=PAYMENTS, status_code=200)
async def top_up(call: Caller, name: FromPath[str], data: JSONBody[TopUp]) -> Receipt:
    return await call.write(lambda store, act: credit.top_up(store, act, name, data))


@post("/refunds", opt=PAYMENTS, status_code=200)
async def refund(call: Caller, data: JSONBody[Refund]) -> Receipt:
    charge = await call.read(lambda store: credit.find_charge(store, data.request_id))
    return await call.write(lambda store, act: credit.refund(store, act, data, charge))


@post("/tenants/{name:str}/adjustments", opt=BILLING, status_code=200)
async def adjust(call: Caller, name: FromPath[str], data: JSONBody[Adjustment]) -> Receipt:
    return await call.write(lambda store, act: credit.adjust(store, act, name, data))


@post("/tenants/{name:str}/write-offs", opt=BILLING, status_code=200)
async def write_off(call: Caller, name: FromPath[str], data: JSONBody[WriteOff]) -> WrittenOff:
    return await call.write(lambda store, act: credit.write_off(store, act, name, data))


ROUTES = [list_entries, list_arrears, top_up, refund, adjust, write_off]
