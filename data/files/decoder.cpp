#include "data/files/decoder.h"

#include <iconv.h>

#include <cerrno>

#include "core/error.h"
#include "core/text.h"

namespace heed {

Encoding marked_encoding(std::string_view start) {
  if (start.starts_with("\xfe\xff")) return Encoding::utf16_big;
  return start.starts_with("\xff\xfe") ? Encoding::utf16_little : Encoding::bytes;
}

Decoder::Decoder(Encoding encoding, LoneSurrogates lone) : encoding_(encoding), lone_(std::move(lone)) {
  if (encoding == Encoding::bytes) return;
  iconv_t converter = iconv_open("UTF-8", encoding == Encoding::utf16_big ? "UTF-16BE" : "UTF-16LE");
  if (converter == reinterpret_cast<iconv_t>(-1))
    throw Error("this system's iconv cannot read UTF-16; save the file as UTF-8");
  converter_ = {converter, iconv_close};
}

std::string Decoder::from_utf16(std::string block) {
  block.insert(0, unfinished_);
  std::string text(2 * block.size(), '\0');  // a unit gives at most 3 bytes
  char *in = block.data(), *out = text.data();
  size_t left = block.size(), room = text.size();
  // It stops at a lone surrogate, and also where the block ends within a character.
  while (iconv(converter_.get(), &in, &left, &out, &room) == static_cast<size_t>(-1) && errno == EILSEQ) {
    const bool is_high = (in[encoding_ == Encoding::utf16_big ? 0 : 1] & 0xFC) == 0xD8;
    const size_t written = (is_high ? lone_.high : lone_.low).copy(out, room);
    out += written;
    room -= written;
    in += 2;
    left -= 2;
  }
  text.resize(out - text.data());
  unfinished_.assign(in, left);
  return text;
}

std::string Decoder::decode(std::string block) {
  if (is_utf16()) block = from_utf16(std::move(block));
  if (!after_return_ && block.find('\r') == std::string::npos) return block;
  has_met_returns_ = true;
  size_t kept = 0;
  for (const char c : block) {
    if (c != '\n' || !after_return_) block[kept++] = c == '\r' ? '\n' : c;
    after_return_ = c == '\r';
  }
  block.resize(kept);
  return block;
}

std::string valid_utf8(std::string_view text) {
  std::string valid;
  size_t done = 0;
  for (size_t i = 0; i < text.size();) {
    const Decoded next = decode_utf8(text.substr(i));
    if (!next.valid) {
      append_utf8(valid.append(text.substr(done, i - done)), kReplacementCharacter);
      done = i + 1;
    }
    i += next.bytes;
  }
  valid.append(text.substr(done));
  return valid;
}

std::string replaced(std::string_view text, std::string_view from, std::string_view to) {
  std::string out;
  for (size_t at = text.find(from); at != std::string_view::npos; at = text.find(from)) {
    out.append(text.substr(0, at)).append(to);
    text.remove_prefix(at + from.size());
  }
  return out.append(text);
}

}  // namespace heed
