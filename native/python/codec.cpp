// The codec by itself, for its tests and its benchmark. A store calls it natively.
#include "codec/codec.h"

#include "arguments.h"
#include "codec/crc32c.h"

namespace kvflash {

void bind_codec(nb::module_& module) {
  using namespace nb::literals;
  module.def("codec_kernels", [] {
    std::vector<std::string> names;
    for (const CodecKernel& kernel : codec_kernels()) names.push_back(kernel.name);
    return names;
  });
  module.def(
      "encode_frames",
      [](nb::handle data, nb::handle frames, size_t kernel) {
        View in(data), out(frames, PyBUF_WRITABLE);
        size_t end = 0;
        uint32_t crc = ~0u;
        for (size_t at = 0; at < in.size(); at += kFrameBytes) {
          size_t size = std::min(kFrameBytes, in.size() - at);
          if (out.size() - end < size + kFrameHeadBytes) throw nb::value_error("too little room");
          size_t length = codec_kernels().at(kernel).encode(in.data() + at, size, out.data() + end);
          crc = crc_update(crc, out.data() + end, length);
          end += length;
        }
        return std::pair(end, ~crc);
      },
      "data"_a, "frames"_a, "kernel"_a = 0);
  module.def(
      "decode_frames",
      [](nb::handle frames, nb::handle data, size_t kernel) -> std::optional<uint32_t> {
        View in(frames), out(data, PyBUF_WRITABLE);
        size_t end = 0;
        uint32_t crc = ~0u;
        for (size_t at = 0; at < out.size(); at += kFrameBytes) {
          size_t size = std::min(kFrameBytes, out.size() - at);
          size_t length = frame_length(in.data() + end, in.size() - end);
          crc = crc_update(crc, in.data() + end, length);
          if (!codec_kernels().at(kernel).decode(in.data() + end, length, out.data() + at, size))
            return std::nullopt;
          end += length;
        }
        return end == in.size() ? std::optional(~crc) : std::nullopt;
      },
      "frames"_a, "data"_a, "kernel"_a = 0);
}

}  // namespace kvflash
