// Text from procs and users: output, crash dumps, CPU lists and addresses. Nothing is dialled.

#include <unistd.h>

#include "fuzzer.h"
#include "monarch/host/line_formatting.h"
#include "monarch/host/reports.h"
#include "monarch/io/binding.h"
#include "monarch/tls/dial.h"

namespace monarch {

void fuzz(Input& input) {
  host::LinePrefixer prefixer;
  host::SimilarLines similar;
  const io::BlackBox box(io::BlackBox::make_memory());
  std::string text;
  while (!input.empty()) {
    text = input.piece();
    prefixer.draw({.rank = input.number() % 3U}, "[mark] ", text);
    similar.add("[mark] ", text);
    accepts([&] { io::parse_cpu_list(text); });
    accepts([&] { tls::host_and_port(text); });
  }
  similar.take();
  MONARCH_CHECK(pwrite(box.fd(), text.data(), text.size(), 0) >= 0);
  MONARCH_CHECK(write(box.fd(), text.data(), text.size()) >= 0);
  host::describe_activity(box);
  host::describe_stack_and_output(box, host::last_lines(text, 3));
}

}  // namespace monarch
