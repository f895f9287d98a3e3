"""A plan, printed layer by layer."""

from hushfleet.ckks import wire
from hushfleet.ckks.plan import Plan


def summarise(plan: Plan) -> str:
    contract, parameters = plan.contract, plan.contract.parameters
    width = max(len(stage.name) for stage in plan.stages) + 2
    lines = [
        f"CKKS at degree {parameters.degree}, {parameters.security}-bit security, primes of "
        f"{' + '.join(str(q.bit_length()) for q in parameters.key_primes)} bits",
        f"batch {contract.batch}, inputs in [{contract.request.low:.4g}, "
        f"{contract.request.high:.4g}], error at most {plan.max_error:g}, "
        f"{plan.headroom_bits:.1f} bits of headroom",
        f"request {wire.request_size(contract, contract.batch):,} bytes, "
        f"reply {wire.reply_size(contract, contract.batch):,}, keys {wire.keys_size(contract):,}",
        f"{'layer':{width}}depth  precision  ciphertext bytes  estimated ms",
    ]
    for stage in plan.stages:
        left = stage.level - stage.drops
        size = stage.parts * wire.polynomial_size(parameters.degree, parameters.primes[:left])
        lines.append(
            f"{stage.name:{width}}{len(parameters.primes) - left:5}{stage.precision_bits:6.1f} bits"
            f"{size:18,}{stage.estimated_ms:14.2f}"
        )
    return "\n".join(lines)
