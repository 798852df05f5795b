#include "frontend/grpc/http2/flood.h"

#include <nghttp2/nghttp2.h>

enum {
    BURST = 10000,
    FRAMES_PER_SECOND = 1000,
    FRAMES_PER_ANSWER = 4,
    DATA_BYTES_PER_FRAME = 1024
};

void ferry_grpc_flood_init(ferry_grpc_flood_gauge *gauge) {
    *gauge = (ferry_grpc_flood_gauge){.allowance = BURST,
                                      .burst = BURST,
                                      .refilled_ns = ferry_now_ns(),
                                      .skipped_bytes = NGHTTP2_CLIENT_MAGIC_LEN};
}

static void allow(ferry_grpc_flood_gauge *gauge, int64_t count) {
    gauge->allowance = FERRY_MIN(gauge->allowance + count, gauge->burst);
}

void ferry_grpc_flood_widen(ferry_grpc_flood_gauge *gauge, int64_t count) {
    gauge->burst += count;
    allow(gauge, count);
}

void ferry_grpc_flood_note_answer(ferry_grpc_flood_gauge *gauge) {
    allow(gauge, FRAMES_PER_ANSWER);
}

static void count_frame(ferry_grpc_flood_gauge *gauge) {
    const uint8_t *header = gauge->header;
    int64_t length = header[0] << 16 | header[1] << 8 | header[2];
    allow(gauge, header[3] == NGHTTP2_DATA && length > 0 ? length / DATA_BYTES_PER_FRAME : -1);
    gauge->skipped_bytes = (size_t)length;
    gauge->header_bytes = 0;
}

bool ferry_grpc_flood_admit(ferry_grpc_flood_gauge *gauge, const uint8_t *bytes,
                            size_t size_bytes) {
    size_t offset = gauge->skipped_bytes;
    while (offset < size_bytes) {
        gauge->header[gauge->header_bytes++] = bytes[offset++];
        if (gauge->header_bytes == sizeof gauge->header) {
            count_frame(gauge);
            offset += gauge->skipped_bytes;
        }
    }
    gauge->skipped_bytes = offset - size_bytes;
    if (gauge->allowance < 0) {
        int64_t now_ns = ferry_now_ns();
        allow(gauge, (now_ns - gauge->refilled_ns) / (FERRY_SECOND / FRAMES_PER_SECOND));
        gauge->refilled_ns = now_ns;
    }
    return gauge->allowance >= 0;
}
