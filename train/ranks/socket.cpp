#include "train/ranks/socket.h"

#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <memory>

#include "core/error.h"

namespace heed {
namespace {

constexpr size_t kHeaderBytes = 1 + sizeof(uint64_t);

template <class Value>
void set_option(const Socket& socket, int level, int name, const Value& value) {
  setsockopt(socket.descriptor(), level, name, &value, sizeof(value));
}

Socket open_socket(int family, int flags = 0) {
  Socket opened(socket(family, SOCK_STREAM | SOCK_CLOEXEC | flags, 0));
  set_option(opened, SOL_SOCKET, SO_REUSEADDR, 1);  // or a restarted job would find its port taken
  return opened;
}

template <class Address>
Socket bound_to(int family, const Address& address) {
  Socket socket = open_socket(family, SOCK_NONBLOCK);
  if (family == AF_INET6) set_option(socket, IPPROTO_IPV6, IPV6_V6ONLY, 0);
  const bool is_bound =
      bind(socket.descriptor(), reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0;
  return is_bound ? std::move(socket) : Socket();
}

Socket bound_to_ipv4(uint32_t address, int port) {
  return bound_to(AF_INET,
                  sockaddr_in{.sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(address)}});
}

}  // namespace

Socket& Socket::operator=(Socket&& other) noexcept {
  std::swap(descriptor_, other.descriptor_);
  return *this;
}

Socket::~Socket() {
  if (descriptor_ >= 0) close(descriptor_);
}

Socket Socket::reserve() {
  Socket socket = bound_to_ipv4(INADDR_LOOPBACK, 0);
  if (!socket) throw Error(message("cannot find a port for the ranks to meet on: ", std::strerror(errno)));
  return socket;
}

Socket Socket::listen(int port, bool everywhere) {
  Socket socket;
  if (everywhere)
    socket = bound_to(AF_INET6, sockaddr_in6{.sin6_family = AF_INET6, .sin6_port = htons(port)});
  if (!socket) socket = bound_to_ipv4(everywhere ? INADDR_ANY : INADDR_LOOPBACK, port);
  if (socket && ::listen(socket.descriptor_, SOMAXCONN) == 0) return socket;
  throw Error(message("rank 0 cannot listen on port ", port, ": ", std::strerror(errno),
                      ". Choose another with HEED_RENDEZVOUS=HOST:PORT"));
}

Socket Socket::connect(const std::string& host, int port, std::string& failure) {
  const addrinfo hints = {.ai_socktype = SOCK_STREAM};
  addrinfo* found = nullptr;
  const int status = getaddrinfo(host.c_str(), std::to_string(port).c_str(), &hints, &found);
  if (status != 0) {
    failure = gai_strerror(status);
    return Socket();
  }
  const std::unique_ptr<addrinfo, void (*)(addrinfo*)> addresses(found, freeaddrinfo);
  for (const addrinfo* address = found; address != nullptr; address = address->ai_next) {
    Socket socket = open_socket(address->ai_family);
    set_option(socket, SOL_SOCKET, SO_SNDTIMEO, timeval{.tv_sec = 5});
    if (::connect(socket.descriptor_, address->ai_addr, address->ai_addrlen) != 0) {
      failure = std::strerror(errno == EINPROGRESS ? ETIMEDOUT : errno);
    } else if (socket.port() != port) {  // While nobody listens, a socket can connect to itself.
      return socket;
    }
  }
  return Socket();
}

Socket Socket::accept() const { return Socket(accept4(descriptor_, nullptr, nullptr, SOCK_CLOEXEC)); }

int Socket::port() const {
  sockaddr_in6 address = {};  // An IPv4 address has its port in the same place.
  socklen_t length = sizeof(address);
  getsockname(descriptor_, reinterpret_cast<sockaddr*>(&address), &length);
  return ntohs(address.sin6_port);
}

Connection::Connection(Socket socket) : socket_(std::move(socket)) {
  if (socket_) set_option(socket_, IPPROTO_TCP, TCP_NODELAY, 1);
}

void Connection::send(Frame::Kind kind, std::string_view content) {
  if (!socket_) return;
  const uint64_t length = content.size();
  outgoing_ += static_cast<char>(kind);
  outgoing_.append(reinterpret_cast<const char*>(&length), sizeof(length)).append(content);
  flush();
}

// A broken connection is left for receive() to find.
void Connection::flush() {
  while (has_unsent()) {
    const ssize_t count = ::send(socket_.descriptor(), &outgoing_[sent_], outgoing_.size() - sent_,
                                 MSG_DONTWAIT | MSG_NOSIGNAL);
    if (count <= 0) return;
    sent_ += count;
  }
  outgoing_.clear();
  sent_ = 0;
}

bool Connection::receive() {
  std::array<char, 1 << 16> buffer;
  const ssize_t count = recv(socket_.descriptor(), buffer.data(), buffer.size(), MSG_DONTWAIT);
  if (count > 0) incoming_.append(buffer.data(), count);
  return count > 0 || (count < 0 && (errno == EAGAIN || errno == EINTR));
}

std::optional<Frame> Connection::next() {
  if (incoming_.size() < kHeaderBytes) return std::nullopt;
  uint64_t length = 0;
  std::memcpy(&length, &incoming_[1], sizeof(length));
  if (incoming_.size() - kHeaderBytes < length) return std::nullopt;
  Frame frame = {static_cast<Frame::Kind>(incoming_[0]), incoming_.substr(kHeaderBytes, length)};
  incoming_.erase(0, kHeaderBytes + length);
  return frame;
}

}  // namespace heed
