"""Flash attention's three kernels, on packed rows of unequal length.

A head is split into D1 + D2 columns, each a power of two, so that a head of 80 is not padded to 128. Scores are in base
2. A tile that passes its row's end reads the next row's tokens: masks keep them out, and they are never stored.
dq has a kernel of its own, because adding it with atomics from the dk/dv kernel was measured slower.
Dropout's seed is the number `seed`, or is read from `Seed`: a CUDA graph would replay a number for ever.
"""

import triton
import triton.language as tl

LN2 = tl.constexpr(0.6931471805599453)
INFINITY = tl.constexpr(float("inf"))
# Each row's statistics start at a multiple of this, so that they are loaded whole and aligned.
SLOT = tl.constexpr(128)


@triton.jit
def _row(Starts, index):
    """A row's first token, its length, and where its statistics start."""
    base = tl.load(Starts + index)
    return base, tl.load(Starts + index + 1) - base, (base // SLOT + index) * SLOT


@triton.jit
def _fill_tail(Statistics, length, value: tl.constexpr):
    """From a row's end to the end of its slot, which the backward kernels load whole."""
    tail = length + tl.arange(0, SLOT)
    tl.store(Statistics + tail, tl.full((SLOT,), value, tl.float32), tail < tl.cdiv(length, SLOT) * SLOT)


@triton.jit
def _load(First, Second, token, col, D1: tl.constexpr, D2: tl.constexpr):
    first = First.load([token, col])
    return first, Second.load([token, col + D1]) if D2 > 0 else first


@triton.jit
def _zeros(ROWS: tl.constexpr, D1: tl.constexpr, D2: tl.constexpr):
    return tl.zeros((ROWS, D1), tl.float32), tl.zeros((ROWS, D2 if D2 > 0 else 16), tl.float32)


@triton.jit
def _store(Out, tokens, inside, first, second, WIDTH: tl.constexpr, D1: tl.constexpr, D2: tl.constexpr):
    Rows = Out + tokens.to(tl.int64)[:, None] * WIDTH
    tl.store(Rows + tl.arange(0, D1)[None, :], first.to(Out.dtype.element_ty), inside[:, None])
    if D2 > 0:
        tl.store(Rows + D1 + tl.arange(0, D2)[None, :], second.to(Out.dtype.element_ty), inside[:, None])


@triton.jit
def _scores(a1, a2, b1, b2, D2: tl.constexpr):
    s = tl.dot(a1, b1.T)
    if D2 > 0:
        s = tl.dot(a2, b2.T, s)
    return s


@triton.jit
def _salt(seed, head, tokens):
    x = (tokens.to(tl.uint32) ^ tl.cast(seed, tl.uint32)) * 0x2C1B3C6D + tl.cast(head, tl.uint32) * 0x297A2D39
    return (x ^ (x >> 15)) * 0x7FEB352D


@triton.jit
def _kept(salt, keys, DROP: tl.constexpr):
    """Dropout's mask is a hash of seed, head, query and key, so that backward can make it again in any tiling."""
    x = (salt + keys.to(tl.uint32)) * 0x297A2D39
    x = (x ^ (x >> 15)) * 0x2C1B3C6D
    return (x >> 8).to(tl.int32) >= DROP


@triton.jit
def _key_spans(m, length, CAUSAL: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr):
    """For queries from m on: where the keys that need no mask end, where all keys end, and each query's last key."""
    if CAUSAL:
        return m // BN * BN, tl.minimum(m + BM, length), m + tl.arange(0, BM)
    else:
        return length // BN * BN, length, tl.zeros((BM,), tl.int32) + length - 1


@triton.jit(do_not_specialize=["seed"])
def forward(
    Q1, Q2, KV1, KV2, Out, Lse, Starts, slots, scale, seed, Seed,
    H: tl.constexpr, G: tl.constexpr, CAUSAL: tl.constexpr, DROP: tl.constexpr,
    D1: tl.constexpr, D2: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr, WARP_SPECIALIZE: tl.constexpr,
):
    head = tl.program_id(0)
    base, length, slot = _row(Starts, tl.program_id(2))
    m = (tl.num_programs(1) - 1 - tl.program_id(1)) * BM  # the queries with the most keys go first
    if m >= length:
        return
    if m == 0:
        _fill_tail(Lse + head * slots + slot, length, INFINITY)
    if Seed is not None:
        seed = tl.load(Seed)
    rows = m + tl.arange(0, BM)
    k_col = (H + head // (H // G)) * (D1 + D2)
    q1, q2 = _load(Q1, Q2, base + m, head * (D1 + D2), D1, D2)
    o1, o2 = _zeros(BM, D1, D2)
    total = tl.zeros((BM,), tl.float32)
    peak = tl.full((BM,), -1e30, tl.float32)
    clear, end, last = _key_spans(m, length, CAUSAL, BM, BN)
    for masked in tl.static_range(2):
        for n in tl.range(clear if masked else 0, end if masked else clear, BN, warp_specialize=WARP_SPECIALIZE):
            keys = n + tl.arange(0, BN)[None, :]
            k1, k2 = _load(KV1, KV2, base + n, k_col, D1, D2)
            s = _scores(q1, q2, k1, k2, D2)
            if masked:
                s = tl.where(keys <= last[:, None], s, -1e30)
            top = tl.maximum(peak, tl.max(s, 1) * scale)
            p = tl.exp2(s * scale - top[:, None])
            shrink = tl.exp2(peak - top)
            total = total * shrink + tl.sum(p, 1)
            peak = top
            if DROP:
                p = tl.where(_kept(_salt(seed, head, base + rows)[:, None], keys, DROP), p, 0.0)
            v1, v2 = _load(KV1, KV2, base + n, k_col + G * (D1 + D2), D1, D2)
            weights = p.to(q1.dtype)
            o1 = tl.dot(weights, v1, o1 * shrink[:, None])
            if D2 > 0:
                o2 = tl.dot(weights, v2, o2 * shrink[:, None])
    tl.store(Lse + head * slots + slot + rows, peak + tl.log2(total), rows < length)
    share = (1 / (total * (1 - DROP / 2**24)))[:, None]
    _store(Out + head * (D1 + D2), base + rows, rows < length, o1 * share, o2 * share, H * (D1 + D2), D1, D2)


@triton.jit(do_not_specialize=["seed"])
def backward_q(
    Q1, Q2, KV1, KV2, DO1, DO2, O1, O2, DQkv, Lse, Delta, Starts, slots, scale, seed, Seed,
    H: tl.constexpr, G: tl.constexpr, CAUSAL: tl.constexpr, DROP: tl.constexpr,
    D1: tl.constexpr, D2: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):
    """dq = sum over keys of p (dp - delta) k. It also stores delta = sum(o do), which the dk/dv kernel reads."""
    head = tl.program_id(0)
    base, length, slot = _row(Starts, tl.program_id(2))
    m = (tl.num_programs(1) - 1 - tl.program_id(1)) * BM
    if m >= length:
        return
    if m == 0:
        _fill_tail(Delta + head * slots + slot, length, 0.0)
    if Seed is not None:
        seed = tl.load(Seed)
    rows = m + tl.arange(0, BM)
    q_col = head * (D1 + D2)
    k_col = (H + head // (H // G)) * (D1 + D2)
    q1, q2 = _load(Q1, Q2, base + m, q_col, D1, D2)
    do1, do2 = _load(DO1, DO2, base + m, q_col, D1, D2)
    o1, o2 = _load(O1, O2, base + m, q_col, D1, D2)
    delta = tl.sum(o1.to(tl.float32) * do1.to(tl.float32), 1)
    if D2 > 0:
        delta += tl.sum(o2.to(tl.float32) * do2.to(tl.float32), 1)
    at = head * slots + slot + rows
    tl.store(Delta + at, delta, rows < length)
    lse = tl.load(Lse + at)
    dq1, dq2 = _zeros(BM, D1, D2)
    clear, end, last = _key_spans(m, length, CAUSAL, BM, BN)
    for masked in tl.static_range(2):
        for n in tl.range(clear if masked else 0, end if masked else clear, BN):
            keys = n + tl.arange(0, BN)[None, :]
            k1, k2 = _load(KV1, KV2, base + n, k_col, D1, D2)
            v1, v2 = _load(KV1, KV2, base + n, k_col + G * (D1 + D2), D1, D2)
            s = _scores(q1, q2, k1, k2, D2)
            dp = _scores(do1, do2, v1, v2, D2)
            p = tl.exp2(s * scale - lse[:, None])
            if masked:
                p = tl.where(keys <= last[:, None], p, 0.0)
            if DROP:
                kept = _kept(_salt(seed, head, base + rows)[:, None], keys, DROP)
                dp = tl.where(kept, dp * (1 / (1 - DROP / 2**24)), 0.0)
            ds = (p * (dp - delta[:, None])).to(q1.dtype)
            dq1 = tl.dot(ds, k1, dq1)
            if D2 > 0:
                dq2 = tl.dot(ds, k2, dq2)
    width: tl.constexpr = (H + 2 * G) * (D1 + D2)
    _store(DQkv + q_col, base + rows, rows < length, dq1 * (scale * LN2), dq2 * (scale * LN2), width, D1, D2)


@triton.jit(do_not_specialize=["seed"])
def backward_kv(
    Q1, Q2, KV1, KV2, DO1, DO2, DQkv, Lse, Delta, Starts, slots, scale, seed, Seed,
    H: tl.constexpr, G: tl.constexpr, CAUSAL: tl.constexpr, DROP: tl.constexpr,
    D1: tl.constexpr, D2: tl.constexpr, BM: tl.constexpr, BN: tl.constexpr,
):
    """Sums over the queries of all heads in the group. Past a row's end the log-sum-exp is infinite, so p is 0."""
    tl.static_assert(BN % BM == 0)
    group = tl.program_id(0)
    n = tl.program_id(2) * BN
    base, length, slot = _row(Starts, tl.program_id(1))
    if n >= length:
        return
    if Seed is not None:
        seed = tl.load(Seed)
    keys = n + tl.arange(0, BN)
    k_col = (H + group) * (D1 + D2)
    v_col = (H + G + group) * (D1 + D2)
    k1, k2 = _load(KV1, KV2, base + n, k_col, D1, D2)
    v1, v2 = _load(KV1, KV2, base + n, v_col, D1, D2)
    dk1, dk2 = _zeros(BN, D1, D2)
    dv1, dv2 = _zeros(BN, D1, D2)
    clear = n + BN if CAUSAL else 0  # the first query that sees all these keys
    for masked in tl.static_range(1 if CAUSAL else 0, -1, -1):  # of the loop orders, this spills the fewest registers
        for member in range(H // G):
            head = group * (H // G) + member
            at = head * slots + slot
            for m in tl.range(n if masked else clear, tl.minimum(clear, length) if masked else length, BM):
                rows = m + tl.arange(0, BM)
                q1, q2 = _load(Q1, Q2, base + m, head * (D1 + D2), D1, D2)
                do1, do2 = _load(DO1, DO2, base + m, head * (D1 + D2), D1, D2)
                s = _scores(k1, k2, q1, q2, D2)
                dp = _scores(v1, v2, do1, do2, D2)
                p = tl.exp2(s * scale - tl.load(Lse + at + rows)[None, :])
                if masked:
                    p = tl.where(rows[None, :] >= keys[:, None], p, 0.0)
                used = p
                if DROP:
                    kept = _kept(_salt(seed, head, base + rows)[None, :], keys[:, None], DROP)
                    used = tl.where(kept, p, 0.0)
                    dp = tl.where(kept, dp * (1 / (1 - DROP / 2**24)), 0.0)
                ds = (p * (dp - tl.load(Delta + at + rows)[None, :])).to(k1.dtype)
                weights = used.to(k1.dtype)
                dv1 = tl.dot(weights, do1, dv1)
                dk1 = tl.dot(ds, q1, dk1)
                if D2 > 0:
                    dv2 = tl.dot(weights, do2, dv2)
                    dk2 = tl.dot(ds, q2, dk2)
    width: tl.constexpr = (H + 2 * G) * (D1 + D2)
    boost: tl.constexpr = 1 / (1 - DROP / 2**24)
    _store(DQkv + k_col, base + keys, keys < length, dk1 * (scale * LN2), dk2 * (scale * LN2), width, D1, D2)
    _store(DQkv + v_col, base + keys, keys < length, dv1 * boost, dv2 * boost, width, D1, D2)
