// Threads and their memory. OpenMP resolves to the runtime that torch loaded, so both use one pool.
#pragma once

#include <cstdint>

namespace octavo {

inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

// At most `wanted`, and no more than the limit or the cores that the caller may run on.
int usable_threads(int wanted);
void limit_threads(int most);
// OpenMP's count for the calling thread alone, which torch follows too. torch's own setter also reaches other threads.
void set_own_threads(int count);

// Below `enough` work, waking other threads costs more than they save.
inline int team(int wanted, int64_t work, int64_t enough = 1 << 16) { return work < enough ? 1 : usable_threads(wanted); }

// Memory of the calling thread, aligned to 64 bytes and kept between calls: fresh pages would cost more than a small
// matmul. It is valid until that thread asks for the same kind of buffer again.
enum class Buffer { kScratch, kRow, kRounded, kHidden, kResults, kRouting, kShared, kBlock, kCount };
void* buffer(Buffer, int64_t bytes);

}  // namespace octavo
