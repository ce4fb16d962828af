"""A row's seed, as every kind of job derives it. Stored jobs resume by this formula."""

import xxhash


def row_seed(job_seed: int, row_id: object) -> int:
    return xxhash.xxh3_64_intdigest(f"{job_seed} {row_id}".encode(errors="surrogatepass"))
