ARG BUILD_IMAGE=rust:1.95-bookworm
ARG RUNTIME_IMAGE=debian:bookworm-slim

FROM ${BUILD_IMAGE} AS build
WORKDIR /source
COPY Cargo.toml Cargo.lock ./
COPY benches benches
COPY src src
RUN CARGO_PROFILE_RELEASE_STRIP=true cargo build --release --locked && install -d -m 700 /empty/data

FROM ${RUNTIME_IMAGE}
# For outside services over HTTPS.
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/ringway /usr/local/bin/
COPY --from=build --chown=10001:10001 /empty/data /var/lib/ringway
USER 10001:10001
# So a node needs RINGWAY_SECRET and RINGWAY_API_TOKEN, and refuses to start without them.
ENV RINGWAY_LISTEN=0.0.0.0:8080 \
    RINGWAY_API_LISTEN=0.0.0.0:8081 \
    RINGWAY_PEER_LISTEN=0.0.0.0:7946 \
    RINGWAY_DATA_DIR=/var/lib/ringway
VOLUME /var/lib/ringway
EXPOSE 8080 8081 7946 7946/udp
HEALTHCHECK --interval=5s --timeout=3s --start-period=30s CMD ["ringway", "ready"]
ENTRYPOINT ["ringway"]
CMD ["serve"]
