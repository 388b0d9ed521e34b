//! A capsule with no node around it, for programs that cannot start themselves again, such as test harnesses.

fn main() -> std::process::ExitCode {
    fascicle_capsule::dispatch();
    eprintln!("this program is started by `Capsule::start`; name it in `Config::program`");
    std::process::ExitCode::FAILURE
}
